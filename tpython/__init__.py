"""Run Python on a shared multi-GPU server. These modules are internal."""

__version__ = "0.3.0"
STORED_VERSION = 3  # Of the private files. migration.py brings earlier versions forward.
