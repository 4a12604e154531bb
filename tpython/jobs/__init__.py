"""What is stored of jobs, and how their state changes."""
