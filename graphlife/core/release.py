"""Releases ledger entries in an order that leaves no dangling pointer, and can be retried."""

from collections.abc import Callable

import attrs

from graphlife.core import events, faults
from graphlife.core.deadline import Deadline
from graphlife.core.device import Device, synchronize_on_thread
from graphlife.core.errors import ChannelBroken, DeviceLost, GraphlifeError, summarize
from graphlife.core.ledger import Entry, Phase, run_once


@attrs.frozen
class ReleaseFailure:
    what: str
    error: BaseException

    def __str__(self) -> str:
        return f"{self.what}: {summarize(self.error)}"


@attrs.frozen
class Fault(ReleaseFailure):
    """A channel that had broken unnoticed. It holds nothing back, but must be raised."""

    error: ChannelBroken


def release(
    entries: list[Entry],
    devices: set[Device],
    device_deadline: Deadline,
    peer_deadline: Deadline,
    after_graphs: list[Callable[[], object]],
) -> list[ReleaseFailure]:
    """Stop all use of the entries, wait for the devices, and run the steps phase by phase.

    An entry stays live if its step fails, or is unsafe after another failure.
    """
    newest_first = sorted(entries, key=lambda entry: -entry.serial)
    for entry in newest_first:
        entry.retire()
    failures = _wait_for_devices(devices, device_deadline)
    # A lost device runs nothing more, so nothing can follow a pointer. A busy one still might.
    if all(isinstance(failure.error, DeviceLost) for failure in failures):
        is_healthy = not failures
        failures += _run_phase(Phase.GRAPHS, newest_first, peer_deadline)
        run_once(after_graphs)
        unreachable = _unreachable_from_graphs(newest_first)
        for phase in list(Phase)[1:]:
            failures += _run_phase(phase, unreachable, peer_deadline)
        if is_healthy:
            failures += _reclaim(devices)
    causes = {failure.what: failure for failure in reversed(failures)}
    for entry in newest_first:
        if failures and entry.is_live:
            cause = causes.get(_describe(entry), failures[0])
            message = f"keeping {_describe(entry)} until a later close(), because of {cause}"
            events.warning("resource.kept", message, **entry.fields())
    return failures


def as_error(name: str, failures: list[ReleaseFailure]) -> BaseException:
    """Return the exception for an unfinished release. An interrupt or exit is not wrapped."""
    for failure in failures:
        if not isinstance(failure.error, Exception):
            return failure.error
    if all(isinstance(failure, Fault) for failure in failures):
        first, *others = (failure.error for failure in failures)
        for other in others:
            first.add_note(f"Also: {other.args[0]}")
        first.add_note(f"It was found as {name!r} released it. Do not use the latest results.")
        return first
    listed = "".join(f"\n  - {failure}" for failure in failures)
    error = GraphlifeError(
        f"{name!r} is not fully released. What is left stays in the ledger, and close() tries "
        f"it again.{listed}"
    )
    error.__cause__ = failures[0].error
    return error


def _describe(entry: Entry) -> str:
    return f"{entry.info.kind} {entry.info.name!r} of {entry.info.owner!r}"


def _wait_for_devices(devices: set[Device], deadline: Deadline) -> list[ReleaseFailure]:
    failures = []
    for device in devices:
        try:
            faults.reach("release.wait")
            synchronize_on_thread(device, deadline)
        except BaseException as error:  # noqa: BLE001 - the caller raises it
            failures.append(ReleaseFailure(f"the wait for {device.name}", error))
    return failures


def _unreachable_from_graphs(entries: list[Entry]) -> list[Entry]:
    """Return the entries that no graph can point at, counting only graphs that were not reset.

    A graph may point at any local resource, but only at the channels of its own session.
    """
    sessions = {e.info.owner for e in entries if e.steps and e.steps[0].phase is Phase.GRAPHS}
    return [e for e in entries if not sessions or (e.ranks and e.info.owner not in sessions)]


def _run_phase(phase: Phase, entries: list[Entry], deadline: Deadline) -> list[ReleaseFailure]:
    failures = []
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
            failures.append(ReleaseFailure(_describe(entry), error))
        finally:
            entry.releasing.release()
        if not steps:
            entry.close()
    return failures


def _reclaim(devices: set[Device]) -> list[ReleaseFailure]:
    failures = []
    for device in devices:
        try:
            device.reclaim()
        except RuntimeError as error:
            failures.append(ReleaseFailure(f"the cached memory of {device.name}", error))
    return failures
