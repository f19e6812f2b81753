"""Finds events and messages in one line, whatever a log collector has put around them."""

import json
import re
from collections.abc import Iterator
from typing import Any

EVENT_PREFIX = '{"graphlife"'
NAME = re.compile(r"graphlife|103,114,97,112,104,108,105,102,101")
"""It is in every line that matters. journald lists the bytes of a line that has colours."""

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_BYTES = re.compile(r"(?<=\[)\d{1,3}(?:,\d{1,3})++(?=\])")
_CSV_FIELD = re.compile(r'(?<![^,;\t])"((?:[^"]++|"")*+)"(?![^,;\t])')
_STRING = re.compile(r'"((?:[^"\\]++|\\.)*+)"?')  # a line may be cut off in one
_OURS = re.compile(r'graphlife(?:\\*+"++: ?\d| warning | error |\.core\.errors\.)')
_VERSION = re.compile(r"""graphlife(?:[\\"']++|&quot;): ?\d""")
_EVENT_START = re.compile(r'(?=\{"graphlife":)')
_MOST_WRAPPERS = 4
_decode_start = json.JSONDecoder(strict=False).raw_decode  # json accepts lone surrogates


def unwrapped(line: str, wrappers: int = _MOST_WRAPPERS) -> Iterator[str]:
    """Yield the program's own lines: those in a CSV field, a JSON string or a list of bytes."""
    line = _COLOUR.sub("", line).replace("\xa0", " ")  # as text from a web page has
    inner = _wrapped_texts(line) if wrappers and '"graphlife":' not in line else []
    if not inner:
        yield line
    for text in inner:
        for part in filter(NAME.search, text.split("\n")):
            yield from unwrapped(part, wrappers - 1)


def events_in(line: str) -> Iterator[dict[str, Any] | str]:
    """Yield the fields of each event in an unwrapped line, or its text if it is damaged.

    Writers leave several in a line if they share a pipe, or follow one that was killed.
    """
    if not _VERSION.search(line):
        if {"graphlife", "event", "sequence"} <= {*re.split(r'[,;\t".]', line)}:
            yield line  # the header of a table with a column for each field
        return
    before, *pieces = _EVENT_START.split(line)
    if _VERSION.search(before):  # a collector has parsed it, and put its keys in another order
        pieces.insert(0, before if before.startswith("[{") else before[max(0, before.find("{")) :])
    for piece in pieces:
        try:
            found = [*_nested_events(_decode_start(piece)[0])]
        except (ValueError, RecursionError):
            found = []
        yield from found
        if not found:
            yield piece


def _wrapped_texts(line: str) -> list[str]:
    if fields := [each for each in _CSV_FIELD.findall(line) if '""' in each and _OURS.search(each)]:
        return [field.replace('""', '"') for field in fields]
    strings = [_text_of(each) for each in _STRING.findall(line) if _OURS.search(each)]
    lists = [each.split(",") for each in _BYTES.findall(line) if NAME.search(each)]
    return strings + [bytes(int(n) % 256 for n in each).decode(errors="replace") for each in lists]


def _text_of(string: str) -> str:
    try:
        return str(_decode_start(f'"{string}"')[0])
    except ValueError:  # it is a CSV field, in which a backslash is no escape
        return string


def _nested_events(value: object) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict) and "graphlife" in value:
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _nested_events(each)
