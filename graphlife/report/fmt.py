"""Formats counts, ranks, sizes, durations and untrusted text for people."""

import itertools
from collections.abc import Iterable


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def numbers(values: Iterable[int]) -> str:
    """Return the values in order, as ranges such as ``0-3, 5``."""
    streaks = itertools.groupby(enumerate(sorted(values)), lambda pair: pair[1] - pair[0])
    runs = ([value for _, value in streak] for _, streak in streaks)
    return ", ".join(f"{r[0]}-{r[-1]}" if len(r) > 2 else ", ".join(map(str, r)) for r in runs)


def ranks(values: Iterable[int]) -> str:
    distinct = set(values)
    return f"rank{'' if len(distinct) == 1 else 's'} {numbers(distinct)}"


def size(nbytes: float) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes:.0f} B"


def duration(seconds: float) -> str:
    for least, unit, scale in ((3600, "h", 3600), (600, "min", 60), (1, "s", 1)):
        if seconds >= least:
            return f"{seconds / scale:.1f} {unit}"
    return f"{seconds * 1e3:.{0 if seconds >= 0.01 else 1}f} ms"


def printable(text: str) -> str:
    """Escape characters that could control a terminal, start a line or reverse the text."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
