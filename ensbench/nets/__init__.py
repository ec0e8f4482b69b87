"""Architectures, and rewrites that make any network run faster."""
