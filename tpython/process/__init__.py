"""Run a plan to its end: the terminal, the output, the log and the process tree."""
