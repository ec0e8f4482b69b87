"""Flags in, library calls out."""
