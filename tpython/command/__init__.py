"""From the words that were typed to the command that runs."""
