"""The test bed: a simulated GPU driver, made-up servers, and users who run tpython on them."""
