import os

import pytest


@pytest.fixture(params=["", *os.environ.get("JOB_PYTHONS", "").split()])
def python(request, me):
    """JOB_PYTHONS may name the bin folders of further Pythons to run the jobs in."""
    return {"PATH": f"{request.param}:{me.env['PATH']}".lstrip(":")}
