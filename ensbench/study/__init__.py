"""Many jobs from one file: plan them, run them here or on Slurm, and show their state."""
