"""The manifest: what a rank did in a session, in order, in a form that ranks can compare."""

import collections
import copy
import hashlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

Ranks = tuple[int, ...]

_MOST_DISTINCT_CALLS = 256
_LATEST_CALLS = 64

Line = tuple[int, str, bool]
"""An item's position, its text, and whether every rank that came this far has kept that text."""


class Item(NamedTuple):
    """One graph, channel or collective, and the sorted global ranks that must all have it."""

    text: str
    ranks: Ranks


class _Track:
    """The items that some ranks must all have: a digest of all, and the text of enough of them.

    A session may make any number of eager calls between two graphs. Of those, the first of each
    kind and the latest keep their text.
    """

    def __init__(self) -> None:
        self.count = 0
        self.hash = hashlib.sha256()
        self.has_own_items = False
        self.kept: list[Line] = []
        self.latest: collections.deque[Line] = collections.deque(maxlen=_LATEST_CALLS)
        self.seen: set[str] = set()

    def add(self, text: str, is_call: bool) -> None:
        self.count += 1
        self.hash.update(f"{text}\n".encode(errors="replace"))
        if not is_call:
            self.kept += self.latest
            self.latest.clear()
            self.seen.clear()
        elif text in self.seen or len(self.seen) == _MOST_DISTINCT_CALLS:
            self.latest.append((self.count, text, False))
            return
        else:
            self.seen.add(text)
        self.kept.append((self.count, text, True))

    def copy(self, kept: list[Line]) -> Self:
        other = copy.copy(self)
        other.hash, other.latest = self.hash.copy(), self.latest.copy()
        other.kept, other.seen = kept, self.seen.copy()
        return other


Mark = dict[Ranks, tuple[_Track, int]]


class Manifest:
    """Has a track for each group that has items, and for the ranks that such groups share."""

    def __init__(self, items: Iterable[Item] = ()) -> None:
        self._tracks: dict[Ranks, _Track] = {}
        self._within: dict[Ranks, list[_Track]] = {}
        self.extend(items)

    def append(self, item: Item) -> None:
        """Add an eager call or the like. Memory stays flat, however many there are."""
        for track in self._tracks_for(item.ranks):
            track.add(item.text, True)

    def extend(self, items: Iterable[Item]) -> None:
        """Add items that each keep their text, such as a graph and its collectives."""
        for text, ranks in items:
            for track in self._tracks_for(ranks):
                track.add(text, False)

    def digest(self, ranks: Ranks) -> str:
        """Return a digest of what all of ``ranks`` must have. Other subgroups may do other work."""
        return self._track(ranks).hash.hexdigest()[:32]

    def lines(self, ranks: Ranks) -> list[Line]:
        track = self._track(ranks)
        return sorted([*track.kept, *track.latest])

    def subgroups(self, ranks: Ranks) -> list[Ranks]:
        """Return the smaller groups within ``ranks`` that have items of their own."""
        groups = (group for group, track in self._tracks.items() if track.has_own_items)
        return sorted(group for group in groups if set(group) < set(ranks))

    def mark(self) -> Mark:
        return {ranks: (t.copy(t.kept), len(t.kept)) for ranks, t in self._tracks.items()}

    def rewind(self, mark: Mark) -> None:
        """Forget what was added since ``mark``. Later marks are no longer valid."""
        for track, length in mark.values():
            del track.kept[length:]
        self._tracks = {ranks: track.copy(track.kept) for ranks, (track, _) in mark.items()}
        self._within.clear()

    def __iter__(self) -> Iterator[Item]:
        """Yield the items that have kept their text, track by track."""
        return (Item(text, ranks) for ranks in self._tracks for _, text, _ in self.lines(ranks))

    def _track(self, ranks: Ranks) -> _Track:
        around = [group for group in self._tracks if set(ranks) <= set(group)]
        return self._tracks[min(around, key=len)] if around else _Track()

    def _tracks_for(self, ranks: Ranks) -> list[_Track]:
        """Return the tracks that an item of ``ranks`` belongs in, and start those that are new."""
        if ranks not in self._within:
            shared = {ranks, *(tuple(r for r in ranks if r in group) for group in self._tracks)}
            sources = {group: self._track(group) for group in shared - {(), *self._tracks}}
            for group, source in sources.items():
                self._tracks[group] = source.copy(source.kept.copy())
                self._tracks[group].has_own_items = False
                self._within.clear()
            self._tracks[ranks].has_own_items = True
            self._within[ranks] = [self._tracks[group] for group in shared if group]
        return self._within[ranks]


def first_difference(lines_by_rank: dict[int, list[Line]]) -> str | None:
    """Describe the first line in which the manifests of two ranks are known to differ."""
    ranks = list(lines_by_rank)
    sides = [{line[0]: line for line in lines} for lines in lines_by_rank.values()]
    ends = [max(side, default=0) for side in sides]
    previous, unknown = 0, None
    for position in sorted({*sides[0], *sides[1], min(ends) + 1}):
        found = [
            (position, "nothing more", False) if position > end else side.get(position)
            for side, end in zip(sides, ends, strict=True)
        ]
        if unknown is None and (position > previous + 1 or None in found):
            unknown = previous + 1
        previous = position
        texts = ["another eager call" if line is None else line[1] for line in found]
        is_certain = None not in found or any(line and line[2] for line in found)
        if is_certain and texts[0] != texts[1]:
            return (
                f"the first {'known ' if unknown and unknown < position else ''}difference is "
                f"entry {position}, where rank {ranks[0]} has {texts[0]} and rank {ranks[1]} "
                f"has {texts[1]}"
            )
    return None if unknown is None else f"their eager calls differ at entry {unknown} or later"
