"""Run jobs through SLURM."""
