"""Share a machine's GPUs: who has them, who waits, and who may start."""
