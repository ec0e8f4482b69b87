"""Checkpoints, the prediction cache and CSV logs."""
