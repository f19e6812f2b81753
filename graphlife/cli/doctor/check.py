"""The result of one check, which ``graphlife doctor`` prints as one line."""

from typing import Literal, NamedTuple


class Check(NamedTuple):
    """A ``warning`` limits what graphlife can do, and a ``FAILED`` stops it."""

    status: Literal["ok", "warning", "FAILED"]
    text: str
    remedy: str = ""


def ok(text: str) -> Check:
    return Check("ok", text)


def warning(text: str, remedy: str) -> Check:
    return Check("warning", text, remedy)


def failed(text: str, remedy: str = "") -> Check:
    return Check("FAILED", text, remedy)
