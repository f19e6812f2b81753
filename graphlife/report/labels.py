"""Reads a graph's mode and batch size from its label."""

import collections
import functools
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

_COPY = re.compile(r"#[0-9]+$")
_SIZE = re.compile(r"/([0-9]{1,9})(?:/|$)")
_NUMBER = re.compile(r"[0-9]+")
_EXTERNAL = "foreign"  # the N of foreign/N is an index, not a size
_MAX_SIZES = _MAX_MODES = 4


class Label(NamedTuple):
    mode: str
    size: int | None


@functools.cache  # every rank has the same labels
def parse(label: str) -> Label:
    """Split ``mode/size[/variant][#n]``. Without a size, ``*`` stands for each number."""
    name = whole(label)
    if not (found := _SIZE.search(name)):
        return Label(_NUMBER.sub("*", name), None)
    mode = name[: found.start()]
    return Label(mode, None if mode == _EXTERNAL else int(found[1]))


def whole(label: str) -> str:
    """Return the label of the step of which this graph is a piece."""
    return _COPY.sub("", label)


def sizes_of(labels: Iterable[str]) -> list[int]:
    return sorted({size for _, size in map(parse, labels) if size is not None})


def size_range(sizes: Collection[int]) -> str:
    """Return a few sizes as ``1, 2, 4``, and many as ``1-512 (51)``."""
    if len(sizes) > _MAX_SIZES:
        return f"{min(sizes)}-{max(sizes)} ({len(sizes):,})"
    return ", ".join(map(str, sizes))


def describe(labels: Iterable[str]) -> list[str]:
    """Return a phrase for each of the first modes, such as ``35 full of sizes 1-256``."""
    modes = collections.defaultdict(list)
    for label in labels:
        modes[parse(label).mode].append(label)
    phrases = [_phrase(*each) for each in list(modes.items())[:_MAX_MODES]]
    rest = sum(map(len, list(modes.values())[_MAX_MODES:]))
    return phrases + [f"{rest:,} more"] * bool(rest)


def _phrase(mode: str, labels: list[str]) -> str:
    if len(labels) == 1:
        return labels[0]
    phrase = f"{len(labels):,} {mode}"
    if not (sizes := sizes_of(labels)):
        return phrase
    return f"{phrase} of " + (f"sizes {sizes[0]}-{sizes[-1]}" if sizes[1:] else f"size {sizes[0]}")
