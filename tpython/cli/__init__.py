"""The command line: a lazy router, and one file for each verb."""
