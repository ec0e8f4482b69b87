"""Whole jobs: each joins a method to the engine, the store and scoring."""
