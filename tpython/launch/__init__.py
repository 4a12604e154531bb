"""From a request to a placement, to a plan, to a run."""
