"""The code that runs inside a job's Python, and serves it frozen files at their true paths.

A launch copies this package, so an upgrade never reaches a job that has been submitted. It must
run on Python 3.8 without tpython, and at start-up it imports nothing that a user's module could
shadow.
"""
