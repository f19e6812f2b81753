"""What the tests of the runner and of the check against eager share."""

import contextlib

import torch

import graphlife
from tests.support.helpers import read_events, session


@contextlib.contextmanager
def running(me, step, *inputs, options=None, **arguments):
    """Yields the runner of a session that has committed, and closes that session."""
    with session(me, **options or {}) as boot:
        runner = boot.runner("decode", step, *inputs, **arguments)
    with contextlib.closing(boot):
        yield runner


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
