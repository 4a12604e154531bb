"""The login to another server, and the messages that pass over it."""
