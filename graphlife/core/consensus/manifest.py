"""The manifest: what a rank did in a session, in order, in a form that ranks can compare."""

import hashlib
import itertools
from typing import NamedTuple

Ranks = tuple[int, ...]


class Item(NamedTuple):
    """One graph, channel or collective, and the sorted global ranks that must all have it."""

    text: str
    ranks: Ranks


def shared_lines(items: list[Item], ranks: Ranks) -> list[str]:
    """Return the items that all of ``ranks`` must have. Other subgroups may do other work."""
    shared = {group for group in {item.ranks for item in items} if set(ranks) <= set(group)}
    return [item.text for item in items if item.ranks in shared]


def digest(items: list[Item], ranks: Ranks) -> str:
    text = "\n".join(shared_lines(items, ranks))
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]


def subgroups(items: list[Item], ranks: Ranks) -> list[Ranks]:
    """Return the smaller groups within ``ranks`` that have items of their own."""
    return sorted(group for group in {item.ranks for item in items} if set(group) < set(ranks))


def first_difference(lines_by_rank: dict[int, list[str]]) -> str | None:
    """Describe the first line in which the manifests of two ranks differ."""
    (rank, lines), (other, other_lines) = lines_by_rank.items()
    pairs = itertools.zip_longest(lines, other_lines, fillvalue="nothing more")
    for position, (line, other_line) in enumerate(pairs, start=1):
        if line != other_line:
            return (
                f"the first difference is entry {position}, "
                f"where rank {rank} has {line} and rank {other} has {other_line}"
            )
    return None
