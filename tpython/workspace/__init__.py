"""Freeze the code, and bring back what a job writes into the copy."""
