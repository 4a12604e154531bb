"""Run Python on a shared multi-GPU server. These modules are internal."""
