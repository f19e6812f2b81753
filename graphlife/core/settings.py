"""The modes of the audit and of the check, from an argument or from the environment."""

import enum
import os

from graphlife.core.errors import UsageError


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
