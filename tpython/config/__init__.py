"""The flags and the settings files."""
