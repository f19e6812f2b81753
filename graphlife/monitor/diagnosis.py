"""Says why ranks make no progress, from where each of them is. The report uses it too."""

import collections
import enum
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from graphlife.monitor.record import IS_ALONE, Launch, Progress

_MOST_PLACES = 6
_COMPARED = 64
_PLURALS = {"has": "have", "is": "are", "does": "do"}


class Life(enum.StrEnum):
    """What is known of a rank's process. Of several ranks, the first kind here is blamed."""

    FAULTED = "has had a device fault"
    DEAD = "has died"
    EXITED = "has exited"
    STOPPED = "is stopped by a signal"
    SILENT = "does not answer"
    ALIVE = ""


class Cause(enum.StrEnum):
    DEAD = "dead"
    STOPPED = "stopped"
    OTHER_GRAPH = "other_graph"
    BEHIND = "behind"
    STEP = "step"
    KERNEL = "kernel"


_REMEDIES = {
    Cause.DEAD: "Look for the cause in its output and in the kernel's log, and restart all ranks.",
    Cause.STOPPED: "Look at its process with ps and py-spy, and let it go on or restart all ranks.",
    Cause.OTHER_GRAPH: "Make every rank run the same graphs in the same order, and restart them.",
    Cause.BEHIND: "Look at its Python stack, as with py-spy dump.",
    Cause.STEP: (
        "Look at the Python stack, as with py-spy dump. It may compile a kernel, or wait for one "
        "that does not end."
    ),
    Cause.KERNEL: (
        "Look at the kernel with cuda-gdb, and at the links between the GPUs. If it is only slow, "
        "raise GRAPHLIFE_STALL."
    ),
}


class _Reached(enum.IntEnum):
    """How far a rank is with its latest launch."""

    QUEUED = 0
    LAUNCHING = 1
    LAUNCHED = 2
    FINISHED = 3


_ENDLESS = {
    _Reached.QUEUED: (Cause.KERNEL, "a kernel outside any graph"),
    _Reached.LAUNCHING: (Cause.STEP, "a step"),
    _Reached.LAUNCHED: (Cause.KERNEL, "a kernel"),
}


class Position(NamedTuple):
    """``launches`` are its recent ones, oldest first."""

    rank: int
    life: Life
    launches: Sequence[Launch]

    @property
    def waits_in(self) -> Launch | None:
        return next((launch for launch in self.launches if launch.is_unfinished), None)

    @property
    def can_stall(self) -> bool:
        return any(launch.can_stall for launch in self.launches)

    @property
    def reached(self) -> _Reached:
        if (launch := self.waits_in) is None:
            return _Reached.FINISHED
        if launch.progress == Progress.QUEUED:
            return _Reached.QUEUED
        return _Reached.LAUNCHING if launch.is_launching else _Reached.LAUNCHED

    @property
    def latest(self) -> Launch | None:
        """The launch that it waits in, or else its last."""
        return self.waits_in or next(reversed(self.launches), None)


class Stall(NamedTuple):
    """``culprit`` is None unless one rank alone is to blame. ``text`` is whole sentences."""

    cause: Cause
    culprit: int | None
    launch: Launch | None
    text: str
    remedy: str


def diagnose(positions: Sequence[Position], ranks: Mapping[str, Collection[int]]) -> Stall:
    """Some rank must wait, or not be alive. ``ranks`` has those of each owner's session."""
    life = min((each.life for each in positions), key=[*Life].index)
    if life is not Life.ALIVE:
        cause = Cause.STOPPED if life in (Life.STOPPED, Life.SILENT) else Cause.DEAD
        blamed = [each for each in positions if each.life is life]
        lead = f"{_ranks(blamed)} {life}" if len(blamed) == 1 else _plural(blamed, life)
    else:
        cause, blamed, lead = _compare(_alike(positions, ranks), len(positions))
    culprit = blamed[0].rank if len(blamed) == 1 else None
    launch = next(filter(None, (each.latest for each in (*blamed, *positions))), None)
    places = _places(sorted(positions, key=lambda each: each not in blamed))
    return Stall(cause, culprit, launch, f"{lead}: {places}.", _REMEDIES[cause])


def _alike(positions: Sequence[Position], ranks: Mapping[str, Collection[int]]) -> list[Position]:
    """Return ranks that run the same graphs, of which one waits. Other stages have their own."""
    waiting = {each.rank: launch for each in positions if (launch := each.waits_in)}
    sessions = (ranks.get(launch.owner, ()) for launch in waiting.values())
    together = next((each for each in sessions if waiting.keys() & each), waiting)
    return [each for each in positions if each.rank in together]


def _compare(positions: list[Position], world: int) -> tuple[Cause, list[Position], str]:
    """Compare each rank's launches with those of one that waits where most do."""
    waiting = [(each, launch.identity) for each in positions if (launch := each.waits_in)]
    places = collections.Counter(place for _, place in waiting)
    reference, _ = max(waiting, key=lambda each: places[each[1]])
    leads, differences = {}, {}
    for each in positions:
        ours, theirs = _aligned(reference, each)
        pairs = zip(ours, theirs, strict=False)
        if difference := next(((a, b) for a, b in pairs if a.identity != b.identity), None):
            differences[each.rank] = difference
        leads[each.rank] = len(theirs) - len(ours), each.reached
    if differences:
        rank, (usual, other) = next(iter(differences.items()))
        odd = [each for each in positions if each.rank in differences]
        lead = (
            f"the ranks are in different graphs, since rank {rank} launched {other}, where rank "
            f"{reference.rank} launched {usual}"
        )
        return Cause.OTHER_GRAPH, odd if 2 * len(odd) < len(positions) else [], lead
    least = min(leads.values())
    slowest = [each for each in positions if leads[each.rank] == least]
    reached, are_all = slowest[0].reached, len(slowest) == len(positions)
    if reached is _Reached.FINISHED or (reached is _Reached.LAUNCHING and not are_all):
        return Cause.BEHIND, slowest, f"{_ranks(slowest)} {'are' if slowest[1:] else 'is'} behind"
    cause, what = _ENDLESS[reached]
    lead = f"{what} does not end on {_ranks(slowest)}"
    if are_all and len(positions) < world:
        return cause, [], f"{lead}, where it may wait for another pipeline stage or replica"
    return cause, slowest, lead


def _aligned(one: Position, other: Position) -> tuple[list[Launch], list[Launch]]:
    """Return both ranks' launches up to where they are, from the first that they share."""
    ours, theirs = _history(one), _history(other)
    index = {launch.identity: n for n, launch in enumerate(theirs)}
    shared = ((n, index[each.identity]) for n, each in enumerate(ours) if each.identity in index)
    start, their_start = next(shared, (0, 0))
    return ours[start:], theirs[their_start:]


def _history(position: Position) -> list[Launch]:
    latest = position.latest
    reached = (each for each in position.launches if latest and each.number <= latest.number)
    shared = [each for each in reached if each is position.waits_in or not each.flags & IS_ALONE]
    return shared[-_COMPARED:]


def _places(positions: Iterable[Position]) -> str:
    groups = collections.defaultdict(list)
    for each in positions:
        groups[_place(each)].append(each)
    phrases = [f"{_ranks(group)} {both[len(group) > 1]}" for both, group in groups.items()]
    if len(phrases) > _MOST_PLACES:
        rest = sum(map(len, [*groups.values()][_MOST_PLACES:]))
        phrases[_MOST_PLACES:] = [f"{rest} more are elsewhere"]
    return "; ".join(phrases)


def _place(position: Position) -> tuple[str, str]:
    """Return where it is, in words for one rank and for several."""
    if (launch := position.latest) is None:
        known = "nothing that is known here" if position.life is Life.SILENT else "nothing"
        return f"has launched {known}", f"have launched {known}"
    if position.life is not Life.ALIVE or not launch.is_unfinished:
        phrase = f"last launched {position.launches[-1]}"
        if launch.progress == Progress.RUNNING:
            return f"was in {launch}", f"were in {launch}"
        return phrase, phrase
    if launch.is_launching:
        return f"is still launching {launch}", f"are still launching {launch}"
    where = "in" if launch.progress == Progress.RUNNING else "before"
    return f"waits {where} {launch}", f"wait {where} {launch}"


def _plural(positions: list[Position], life: Life) -> str:
    verb, _, rest = life.partition(" ")
    return f"{_ranks(positions)} {_PLURALS[verb]} {rest}"


def _ranks(positions: Sequence[Position]) -> str:
    *others, last = map(str, sorted(each.rank for each in positions))
    return f"ranks {', '.join(others)} and {last}" if others else f"rank {last}"
