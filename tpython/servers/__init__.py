"""Carry a verb to the machine that must run it, which may be this one."""
