"""Data sets, batched augmentation, and readers of saved predictions."""
