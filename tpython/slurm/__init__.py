"""Send the same launch to a SLURM cluster."""
