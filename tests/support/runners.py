"""What the tests of the runner and of the check against eager share."""

import contextlib

import torch
import torch.distributed as dist

import graphlife
from tests.support.helpers import communicator, read_events, session


@contextlib.contextmanager
def running(me, step, *inputs, options=None, **arguments):
    """Yields the runner of a session that has committed, and closes that session."""
    with session(me, **options or {}) as boot:
        runner = boot.runner("decode", step, *inputs, **arguments)
    with contextlib.closing(boot):
        yield runner


@contextlib.contextmanager
def summing(me, by):
    """Yields a sum over the ranks: graphlife's, torch's, or none at all."""

    def by_torch(x):
        dist.all_reduce(x := x.clone())
        return x

    if by == "graphlife":
        with contextlib.closing(communicator(me)) as reduce:
            yield reduce.all_reduce
    else:
        yield by_torch if by == "torch" else lambda x: x * me.world_size


def logged(me, folder):
    """Starts to log, and returns what lists this rank's events of one name."""
    graphlife.configure_logging(folder)
    return lambda name: [e for e in read_events(folder, me.rank) if e["event"] == name]


def rows(me, count=8, width=4):
    """Each row holds its number, counted from 1."""
    return torch.arange(1.0, count + 1, device=me.device)[:, None].repeat(1, width)


def is_capturing():
    with contextlib.suppress(RuntimeError):  # with no GPU, torch answers only in a capture
        return torch.cuda.is_current_stream_capturing()
    return False
