"""What a rank did in a transaction, in order, in a form that ranks can compare."""

import hashlib
import itertools
from typing import NamedTuple

Ranks = tuple[int, ...]


class Item(NamedTuple):
    """One graph, channel or collective, and the sorted global ranks that must all have it."""

    text: str
    ranks: Ranks


def view(items: list[Item], ranks: Ranks) -> list[str]:
    """The items that all of ``ranks`` must share. Other subgroups may do other work."""
    shared = {scope for scope in {item.ranks for item in items} if set(ranks) <= set(scope)}
    return [item.text for item in items if item.ranks in shared]


def digest(lines: list[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode(errors="replace")).hexdigest()[:32]


def subgroups(items: list[Item], ranks: Ranks) -> list[Ranks]:
    """The smaller groups within ``ranks`` that have items of their own."""
    return sorted(scope for scope in {item.ranks for item in items} if set(scope) < set(ranks))


def first_difference(views: dict[int, list[str]]) -> str | None:
    """Where the views of two ranks part."""
    (rank, lines), (other, other_lines) = views.items()
    pairs = itertools.zip_longest(lines, other_lines, fillvalue="nothing more")
    for position, (line, other_line) in enumerate(pairs, start=1):
        if line != other_line:
            return (
                f"the first difference is entry {position}, "
                f"where rank {rank} has {line} and rank {other} has {other_line}"
            )
    return None
