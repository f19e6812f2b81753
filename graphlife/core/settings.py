"""The settings of the audit, the check, the monitor and tuning."""

import enum
import os
import re

from graphlife.core.deadline import LONGEST_TIMEOUT
from graphlife.core.errors import UsageError

_SECONDS = re.compile(r"(\d+(?:\.\d+)?)\s*s?", re.ASCII)
_DEFAULT_STALL, _SHORTEST_STALL = "60", 1


class Mode(enum.StrEnum):
    OFF = "off"
    ON = "on"
    STRICT = "strict"


def checked_mode(mode: object, what: str) -> Mode:
    if not isinstance(mode, str) or mode not in list(Mode):
        raise UsageError(f"{what} is {mode!r}. Use 'on', 'strict' or 'off'.")
    return Mode(mode)


def default_mode() -> Mode:
    return checked_mode(os.environ.get("GRAPHLIFE_AUDIT") or "on", "GRAPHLIFE_AUDIT")


def default_check() -> Mode:
    return checked_mode(os.environ.get("GRAPHLIFE_CHECK") or "on", "GRAPHLIFE_CHECK")


def default_tuning() -> bool:
    if (text := os.environ.get("GRAPHLIFE_TUNING") or "on") not in ("on", "off"):
        raise UsageError(f"GRAPHLIFE_TUNING is {text!r}. Use 'on' or 'off'.")
    return text == "on"


def default_stall() -> float | None:
    """Return None if the flight recorder and the monitor are off."""
    text = os.environ.get("GRAPHLIFE_STALL", "").strip() or _DEFAULT_STALL
    if text.lower() == "off":
        return None
    if (found := seconds(text.lower())) is None or found < _SHORTEST_STALL:
        raise UsageError(
            f"GRAPHLIFE_STALL is {text!r}. It accepts seconds, from 1 up to a week, or off."
        )
    return found


def seconds(text: str) -> float | None:
    found = _SECONDS.fullmatch(text)
    return float(found[1]) if found and 0 < float(found[1]) <= LONGEST_TIMEOUT else None
