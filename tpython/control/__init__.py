"""What the verbs do, whichever backend has a job."""
