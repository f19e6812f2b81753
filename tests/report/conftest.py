"""The real logs that the tests of the report's input start from."""

import functools

import pytest

from graphlife import CaptureAborted, testing
from tests.support.boots import boot, die, failing_boot, logging_to
from tests.support.helpers import read_events, session
from tests.support.logs import HOSTILE


def early_death(me):
    """No decision ties rank 1 to its peers."""
    with pytest.raises(CaptureAborted), session(me, timeout=1):
        if me.rank == 1:
            die()


@pytest.fixture(scope="session")
def logs(tmp_path_factory):
    """``logs(name)`` has the events of each rank in a run of that kind."""
    hostile = functools.partial(failing_boot, error=RuntimeError(HOSTILE), name=HOSTILE)
    bodies = {"good": boot, "failed": failing_boot, "killed": early_death, "hostile": hostile}

    @functools.cache
    def made(name):
        folder, body = tmp_path_factory.mktemp("logs"), bodies[name.split()[0]]
        testing.run_ranks(body, 3, env=logging_to(folder), may_die=[1] * (body is early_death))
        return [read_events(folder, rank) for rank in range(3)]

    return made
