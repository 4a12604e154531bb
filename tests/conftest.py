import fcntl
import signal

import pytest
from bed import needs, simgpu, slurm
from bed.lab import Lab, User
from bed.servers import SEPARATE, LoggedIn, Servers
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Under nohup or `&` these are ignored, and every job would inherit that.
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, signal.SIG_DFL)


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    needs.programs("cc")
    return simgpu.compile_driver(tmp_path_factory.mktemp("driver") / "libnvidia-ml.so.1")


@pytest.fixture
def lab(driver, request, tmp_path_factory):
    """A server with eight simulated GPUs. A test marked `alone` has the real CPUs to itself."""
    alone = request.node.get_closest_marker("alone")
    folder = tmp_path_factory.getbasetemp().parent
    with (folder / "cpus.lock").open("w") as cpus:
        with (folder / "turn.lock").open("w") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            fcntl.flock(cpus, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        lab = Lab(driver)
        yield lab
        lab.close()


@pytest.fixture
def layout():
    """Whether the servers share a home, and where `me` types. A test may parametrize it."""
    return SEPARATE[0]


@pytest.fixture
def laptop(lab):
    return User(lab)


@pytest.fixture
def me(laptop, layout, request):
    return LoggedIn(request.getfixturevalue("servers")["s1"]) if layout.endswith("s1") else laptop


@pytest.fixture
def colleague(lab):
    """A second real Unix user."""
    needs.other_user("nobody")
    return User(lab, "nobody")


@pytest.fixture
def servers(laptop, layout):
    """Three more servers with two GPUs each, which `me` reaches over ssh."""
    needs.root("to start servers")
    needs.programs("sshd", "ssh", "unshare")
    servers = Servers(laptop, share_home=layout.startswith("shared"))
    yield servers
    servers.close()


@pytest.fixture(scope="module")
def cluster():
    with slurm.running() as settings:
        yield settings
