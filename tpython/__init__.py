"""Run Python on a shared multi-GPU server. These modules are internal."""

__version__ = "0.3.0"
