"""The points at which the layers above the core take part in a session.

``graphlife._session.HOOKS`` lists the hooks. The core calls them in that order, and leaves their
context managers in reverse.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Generic, TypeVar

from graphlife.core.findings import Finding
from graphlife.core.graph import GraphRecord
from graphlife.core.ledger import Entry

_Scope = TypeVar("_Scope")  # always Scope, whose module imports this one

_NOTHING = nullcontext()


class Hook(Generic[_Scope]):
    """One concern, such as the audit. A subclass overrides the points that it needs."""

    def while_open(self, scope: _Scope) -> AbstractContextManager[object]:
        """Return a context that stays entered until ``scope`` commits or rolls back.

        It is entered again for each `Attempt` in the scope, also after the commit.
        """
        return _NOTHING

    def around_capture(self, scope: _Scope, record: GraphRecord) -> AbstractContextManager[object]:
        """Return a context around a capture. It is left once the graph is live, or discarded."""
        return _NOTHING

    def capture_started(self, scope: _Scope, record: GraphRecord) -> None:
        """Run once the device is capturing, before any of the graph's work. It must not raise."""

    def capture_ended(self, scope: _Scope, record: GraphRecord) -> None:
        """Run after a successful capture, before the graph is live. It must not raise."""

    def around_discard(self, scope: _Scope, record: GraphRecord) -> AbstractContextManager[object]:
        """Return a context around the clean-up of a failed capture."""
        return _NOTHING

    def before_commit(self, scope: _Scope, graphs: list[GraphRecord]) -> None:
        """Run before this rank votes on ``graphs``, with the device idle. Raising rolls back."""

    def offer(self, scope: _Scope) -> object:
        """Return JSON for the other ranks, as an outermost scope votes on its commit, or None."""
        return None

    def take_offers(self, scope: _Scope, offers: Mapping[int, Any]) -> None:
        """Run once that vote has passed, with each rank's `offer`. It must not raise."""

    def verify(self, scope: _Scope) -> list[Finding]:
        """Return this hook's part of `CaptureSession.verify`."""
        return []

    def around_release(
        self, scopes: Sequence[_Scope], entries: list[Entry], undone_since: int | None
    ) -> AbstractContextManager[Callable[[], None] | None]:
        """Return a context around a release. It may yield a function to run once graphs are reset.

        A rollback undoes the scopes' work after the serial ``undone_since``; a close passes None.
        """
        return _NOTHING

    def ended(self, scope: _Scope) -> None:
        """Run once an outermost scope is closed or rolled back, or has failed to be."""
