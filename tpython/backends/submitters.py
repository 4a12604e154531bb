"""Choose who takes a new job: SLURM, this machine's queue, or the foreground."""

from tpython.backends.protocol import Submitter
from tpython.model import Request


def submitter_for(request: Request) -> Submitter:
    if request.slurm:
        from tpython.backends.slurm.submit import SlurmSubmitter

        return SlurmSubmitter()
    from tpython.backends.local.submit import QueueSubmitter

    if request.queue or request.prints_only:
        return QueueSubmitter()
    from tpython.backends.local.foreground import ForegroundSubmitter

    return ForegroundSubmitter()
