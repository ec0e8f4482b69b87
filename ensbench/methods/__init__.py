"""Ensembling methods, one to a file. `contract.py` says what a method is."""
