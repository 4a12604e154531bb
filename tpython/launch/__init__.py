"""From a command line to stored jobs and their plans."""
