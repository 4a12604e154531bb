"""Run a job inside a private copy of its project: `--cwd copy`."""
