"""The machine: its cores, its GPUs, and which belong together. Knows nothing of jobs."""
