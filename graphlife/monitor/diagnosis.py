"""Says why ranks make no progress, from where each of them is. The report uses it too."""

import collections
import enum
from collections.abc import Collection, Iterable, Sequence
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
    KERNEL = "kernel"


_REMEDIES = {
    Cause.DEAD: "Look for the cause in its output and in the kernel's log, and restart all ranks.",
    Cause.STOPPED: "Look at its process with ps and py-spy, and let it go on or restart all ranks.",
    Cause.OTHER_GRAPH: "Make every rank run the same graphs in the same order, and restart them.",
    Cause.BEHIND: "Look at its Python stack, as with py-spy dump.",
    Cause.KERNEL: (
        "Look at the kernel with cuda-gdb, and at the links between the GPUs. If it is only slow, "
        "raise GRAPHLIFE_STALL."
    ),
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


def diagnose(positions: Sequence[Position], together: Collection[int] | None = None) -> Stall:
    """Some rank must wait, or not be alive. Only ranks ``together`` run the same graphs."""
    life = min((each.life for each in positions), key=[*Life].index)
    if life is not Life.ALIVE:
        cause = Cause.STOPPED if life in (Life.STOPPED, Life.SILENT) else Cause.DEAD
        blamed = [each for each in positions if each.life is life]
        lead = f"{_ranks(blamed)} {life}" if len(blamed) == 1 else _plural(blamed, life)
    else:
        alike = [each for each in positions if together is None or each.rank in together]
        cause, blamed, lead = _compare(alike)
    culprit = blamed[0].rank if len(blamed) == 1 else None
    launch = next(filter(None, (each.latest for each in (*blamed, *positions))), None)
    places = _places(sorted(positions, key=lambda each: each not in blamed))
    return Stall(cause, culprit, launch, f"{lead}: {places}.", _REMEDIES[cause])


def _compare(positions: list[Position]) -> tuple[Cause, list[Position], str]:
    """Compare each rank's launches with those of one that waits where most do."""
    places = collections.Counter(each.waits_in.identity for each in positions if each.waits_in)
    waiting = (each for each in positions if each.waits_in)
    reference = max(waiting, key=lambda each: places[each.waits_in.identity])  # type: ignore[union-attr]
    leads, differences = {}, {}
    for each in positions:
        ours, theirs = _aligned(reference, each)
        pairs = zip(ours, theirs, strict=False)
        if difference := next(((a, b) for a, b in pairs if a.identity != b.identity), None):
            differences[each.rank] = difference
        progress = each.waits_in.progress if each.waits_in else Progress.FINISHED
        leads[each.rank] = len(theirs) - len(ours), progress
    if differences:
        rank, (usual, other) = next(iter(differences.items()))
        odd = [each for each in positions if each.rank in differences]
        lead = (
            f"the ranks are in different graphs, since rank {rank} launched {other}, where rank "
            f"{reference.rank} launched {usual}"
        )
        return Cause.OTHER_GRAPH, odd if 2 * len(odd) < len(positions) else [], lead
    slowest = [each for each in positions if leads[each.rank] == min(leads.values())]
    if idle := [each for each in slowest if not each.waits_in]:
        return Cause.BEHIND, idle, f"{_ranks(idle)} {'are' if idle[1:] else 'is'} behind"
    is_inside = any(each.waits_in.progress == Progress.RUNNING for each in slowest)  # type: ignore[union-attr]
    what = "a kernel" if is_inside else "a kernel outside any graph"
    return Cause.KERNEL, slowest, f"{what} does not end on {_ranks(slowest)}"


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
        if launch.progress == Progress.RUNNING and launch.is_unfinished:
            return f"was in {launch}", f"were in {launch}"
        return phrase, phrase
    where = "in" if launch.progress == Progress.RUNNING else "before"
    return f"waits {where} {launch}", f"wait {where} {launch}"


def _plural(positions: list[Position], life: Life) -> str:
    verb, _, rest = life.partition(" ")
    return f"{_ranks(positions)} {_PLURALS[verb]} {rest}"


def _ranks(positions: Sequence[Position]) -> str:
    *others, last = map(str, sorted(each.rank for each in positions))
    return f"ranks {', '.join(others)} and {last}" if others else f"rank {last}"
