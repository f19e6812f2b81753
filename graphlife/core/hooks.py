"""Where a transaction calls on the pointer audit. ``graphlife.audit`` supplies it."""

import enum
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Literal, Protocol

import attrs

from graphlife.core.consensus.manifest import Item
from graphlife.core.errors import UsageError
from graphlife.core.ledger import Entry

if TYPE_CHECKING:
    from graphlife.core.capture import Capture
    from graphlife.core.scope import Scope

Kind = Literal["freed", "moved", "orphaned", "leaked", "lost"]


@attrs.frozen
class Finding:
    """Something wrong with the memory of a graph.

    Attributes:
        kernel: What points at the buffer. ``None`` for memory that is leaked or lost.
        is_proven: False where the matching word might be padding or a number.
    """

    kind: Kind
    scope: str
    graph: str
    kernel: str | None
    buffer: str
    nbytes: int
    is_proven: bool
    message: str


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


class CaptureAudit(Protocol):
    """The audit of one running capture. Trouble in it is logged, never raised."""

    def read(self) -> None:
        """The graph is complete, and its nodes can be read now."""

    def settle(self) -> None:
        """It has ended well."""

    def abandoning(self) -> AbstractContextManager[None]:
        """Surrounds its being thrown away."""


class SleepState(Protocol):
    """The memory and registrations of suspended graphs. Each method can be repeated."""

    def begin(self) -> None:
        """The ranks have agreed to suspend: let go of what a pause would spoil."""

    def restore(self) -> list[Item]:
        """Put contents back, or raise if the graphs could not run. It is local.

        Returns the collective calls that `register` will make.
        """

    def register(self) -> None:
        """Take again what `begin` let go of. It may be collective."""

    def end(self) -> None:
        """The ranks have agreed to resume."""


class Auditor(Protocol):
    def follow(self, capture: "Capture") -> CaptureAudit:
        """``capture`` has just begun."""

    def verify(self, scope: "Scope") -> list[Finding]: ...

    def veto(self, scope: "Scope") -> Finding | None:
        """What forbids ``owner`` to commit."""

    def slumber(self, scopes: Sequence["Scope"]) -> SleepState:
        """Get ready for a pause, or raise `UsageError` if their graphs would not survive one."""

    def releasing(
        self, scopes: Sequence["Scope"], entries: list[Entry], undone_since: int | None
    ) -> AbstractContextManager[Callable[[], None]]:
        """Surrounds a release, and yields what to call once its graphs are reset.

        In a rollback, ``undone_since`` is the serial after which the owners' work is taken back.
        """


auditor: Auditor
"""``graphlife.audit`` sets it, since imports do not point that way."""
