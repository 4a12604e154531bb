"""Run records, and what drives many launches: the dispatcher and sweeps."""
