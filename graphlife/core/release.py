"""Gives ledger entries back in an order that leaves no dangling pointer, and can be retried."""

from collections.abc import Callable

import attrs

from graphlife.core import events, faults
from graphlife.core.deadline import Deadline
from graphlife.core.device import Device, synchronize_on_thread
from graphlife.core.errors import DeviceLost, GraphlifeError, summarize
from graphlife.core.ledger import Entry, Phase, run_once


@attrs.frozen
class Problem:
    what: str
    error: BaseException

    def __str__(self) -> str:
        return f"{self.what}: {summarize(self.error)}"


def release(
    entries: list[Entry],
    devices: set[Device],
    timeout: float,
    peers: Deadline,
    after_graphs: list[Callable[[], object]],
) -> list[Problem]:
    """Run every step that is safe to run. What fails, or depends on a failure, stays live.

    ``timeout`` bounds the wait for the devices, and ``peers`` the wait for other ranks.
    """
    newest_first = sorted(entries, key=lambda entry: -entry.serial)
    for entry in newest_first:
        entry.retire()
    problems = _wait_for(devices, Deadline(timeout))
    # A lost device runs nothing more, so nothing can follow a pointer. A busy one still might.
    if all(isinstance(problem.error, DeviceLost) for problem in problems):
        is_healthy = not problems
        problems += _run(Phase.GRAPHS, newest_first, peers)
        run_once(after_graphs)
        unreachable = _beyond_surviving_graphs(newest_first)
        for phase in list(Phase)[1:]:
            problems += _run(phase, unreachable, peers)
        if is_healthy:
            problems += _reclaim(devices)
    for entry in newest_first:
        if problems and entry.is_live:
            own = (problem for problem in problems if problem.what == _describe(entry))
            cause = next(own, problems[0])
            message = f"keeping {_describe(entry)} until a later close(), because of {cause}"
            events.warning("resource.kept", message, **entry.fields())
    return problems


def as_error(name: str, problems: list[Problem]) -> BaseException:
    """What to raise for an unfinished release. An interrupt or exit is not wrapped."""
    for problem in problems:
        if not isinstance(problem.error, Exception):
            return problem.error
    listed = "".join(f"\n  - {problem}" for problem in problems)
    error = GraphlifeError(
        f"{name!r} is not fully released. What is left stays in the ledger, and close() tries "
        f"it again.{listed}"
    )
    error.__cause__ = problems[0].error
    return error


def _describe(entry: Entry) -> str:
    return f"{entry.info.kind} {entry.info.name!r} of {entry.info.owner!r}"


def _wait_for(devices: set[Device], deadline: Deadline) -> list[Problem]:
    problems = []
    for device in devices:
        try:
            faults.reach("release.wait")
            synchronize_on_thread(device, deadline)
        except BaseException as error:  # noqa: BLE001 - the caller raises it
            problems.append(Problem(f"the wait for {device.name}", error))
    return problems


def _beyond_surviving_graphs(entries: list[Entry]) -> list[Entry]:
    """A graph may point at any local resource, but only at its own owner's channels."""
    scopes = {e.info.owner for e in entries if e.steps and e.steps[0].phase is Phase.GRAPHS}
    return [e for e in entries if not scopes or (e.ranks and e.info.owner not in scopes)]


def _run(phase: Phase, entries: list[Entry], deadline: Deadline) -> list[Problem]:
    problems = []
    for entry in entries:
        steps = entry.steps
        if not entry.releasing.acquire(blocking=False):
            continue
        try:
            while steps and steps[0].phase is phase:
                faults.reach(phase.value)
                steps[0].run(deadline)
                del steps[0]
        except BaseException as error:  # noqa: BLE001 - the caller raises it, after the other steps
            problems.append(Problem(_describe(entry), error))
        finally:
            entry.releasing.release()
        if not steps:
            entry.close()
    return problems


def _reclaim(devices: set[Device]) -> list[Problem]:
    problems = []
    for device in devices:
        try:
            device.reclaim()
        except RuntimeError as error:
            problems.append(Problem(f"the cached memory of {device.name}", error))
    return problems
