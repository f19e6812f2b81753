"""The schedules (algorithms) of each operation, their cost, and which one a size gets."""

import enum
from collections.abc import Iterator
from fractions import Fraction

import attrs

DEFAULT_CUTOFF = 256 << 10
GROUP = "the process group"
"""Stands beside the schedules for the group's own collective."""

# The cost of one more trip between GPUs, in the bytes that PCIe moves meanwhile: 2 us at 25 GB/s.
_BYTES_PER_TRIP = 48 << 10
# From four GPUs on, writes to all peers at once reach anything from the whole rate of a PCIe link
# to a tenth of it, depending on the machine. Reads keep their rate.
_COST_OF_SCATTERED_WRITES = 3
_NOISE = 1.03  # a schedule must beat the one before it by this factor to replace it


class Schedule(enum.StrEnum):
    PUSH = "push"
    PULL = "pull"
    TWO_SHOT_PUSH = "two_shot_push"
    TWO_SHOT_PULL = "two_shot_pull"

    @property
    def pushes(self) -> bool:
        return self in (Schedule.PUSH, Schedule.TWO_SHOT_PUSH)

    @property
    def shots(self) -> int:
        return 1 if self in (Schedule.PUSH, Schedule.PULL) else 2


class Operation(enum.StrEnum):
    """An operation's size is the bytes of one rank's input."""

    ALL_REDUCE = "all_reduce"
    ALL_GATHER_HEADS = "all_gather_heads"
    LSE_REDUCE = "lse_reduce"

    @property
    def schedules(self) -> tuple[Schedule, ...]:
        return tuple(s for s in Schedule if s.shots == 1 or self is Operation.ALL_REDUCE)

    def shares(self, schedule: Schedule, world: int) -> int:
        """Return how many parts an input is cut into. A peer gets one at a time."""
        return world if self is Operation.LSE_REDUCE or schedule.shots == 2 else 1


@attrs.frozen
class Plan:
    """How one operation is run.

    Attributes:
        steps: From which size each schedule applies, rising from 0.
        cutoff: The largest size at which the kernels beat the group's collective, if it is known.
    """

    steps: tuple[tuple[int, Schedule], ...]
    cutoff: int | None = None

    def schedule(self, nbytes: int) -> Schedule:
        return next(schedule for start, schedule in reversed(self.steps) if start <= nbytes)

    def largest(self, limit: int) -> Iterator[tuple[Schedule, int]]:
        """Yield each step's schedule and largest size, up to ``limit``."""
        ends = [start - 1 for start, _ in self.steps[1:]]
        for (start, schedule), end in zip(self.steps, [*ends, limit], strict=True):
            if start <= limit:
                yield schedule, min(end, limit)


def always(schedule: Schedule, cutoff: int | None = None) -> Plan:
    return Plan(((0, schedule),), cutoff)


def traffic(
    operation: Operation, schedule: Schedule, world: int, transport: str
) -> tuple[Fraction, Fraction]:
    """Return the bytes that leave and enter a GPU per byte of input, without flags and polls."""
    incoming = Fraction((world - 1) * schedule.shots, operation.shares(schedule, world))
    if transport == "peer":
        return incoming, incoming
    if schedule.pushes:
        return 2 * incoming, incoming  # the receiver resets its buffer across the link
    return incoming if operation is Operation.LSE_REDUCE else Fraction(1), incoming


def default_plan(operation: Operation, world: int, transport: str) -> Plan:
    """Plan for a group that has not been timed, by a model of PCIe that counts trips and bytes."""

    def cost(schedule: Schedule) -> tuple[int, Fraction]:
        trips = (1 if schedule.pushes else 3) * schedule.shots  # a pull: fence, flag and read
        is_scattered = schedule.pushes and transport == "peer" and world >= 4
        rate = max(traffic(operation, schedule, world, transport))
        return trips * _BYTES_PER_TRIP, rate * (_COST_OF_SCATTERED_WRITES if is_scattered else 1)

    steps = [(0, min(operation.schedules, key=cost))]
    while True:
        fixed, rate = cost(steps[-1][1])
        leaner = (s for s in operation.schedules if cost(s)[1] < rate)
        overtakes = [
            ((cost(s)[0] - fixed) // (rate - cost(s)[1]) + 1, cost(s)[1], s) for s in leaner
        ]
        if not overtakes:
            return Plan(tuple(steps))
        start, _, schedule = min(overtakes)
        steps.append((start, schedule))


def fitted_plan(times: dict[int, dict[str, float]]) -> Plan:
    """Fit a plan to the contenders' times, by rising size. It has a cutoff if `GROUP` was timed."""
    steps: list[tuple[int, Schedule]] = []
    cutoff = smaller = 0
    for nbytes, found in times.items():
        best = min((schedule for schedule in Schedule if schedule in found), key=found.__getitem__)
        if not steps or found[steps[-1][1]] > _NOISE * found[best]:
            steps.append(((smaller + nbytes) // 2 if steps else 0, best))
        if found[steps[-1][1]] < found.get(GROUP, 0):
            cutoff = nbytes
        smaller = nbytes
    return Plan(tuple(steps), cutoff if GROUP in times[smaller] else None)
