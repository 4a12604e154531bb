"""Run tpython on another server, over one ssh login. That server keeps its jobs' records."""
