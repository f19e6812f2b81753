"""Tracks the sizes that have no graph, and decides when each is captured or given up."""

import contextlib
import re
import time
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Generic, TypeVar

import attrs

from graphlife.core import events
from graphlife.core.attempt import Attempt, Failure
from graphlife.core.consensus.sequence import Abort
from graphlife.core.errors import UsageError
from graphlife.core.ledger import NO_WORK, Entry, ResourceInfo
from graphlife.core.scope import Scope, State, current_scope

KIND = "sizes"
"""Of the ledger entry that says that a scope may yet get graphs."""

RETRY_AFTER = (256, 4096)
"""How many more uses a lazy size waits for, each time that it has run out of memory."""

_OUT_OF_MEMORY = re.compile(r"MemoryError|out of memory|can't allocate memory|ALLOC_FAILED")

_Key = TypeVar("_Key", bound=Hashable)


@attrs.frozen
class Policy:
    """``is_lazy`` captures a size at its first use. ``skips`` leaves out one that fails."""

    is_lazy: bool = False
    skips: bool = False

    def __bool__(self) -> bool:
        return self.is_lazy or self.skips


@attrs.define
class Missing:
    label: str
    uses_left: int | None  # until its next attempt; None if there is none
    failures: int = 0


class Sizes(Generic[_Key]):
    """The sizes of one runner or graph manager. All ranks make it, and make the same calls.

    Args:
        labels: The label of each size, by the caller's key for it.
        while_open: Returns what a late attempt enters, to make the scope's session the current one.
        unblock: See `Attempt`.

    Attributes:
        missing: The sizes that have no graph.
    """

    def __init__(
        self,
        scope: Scope,
        name: str,
        labels: Mapping[_Key, str],
        policy: Policy,
        while_open: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext,
        unblock: Callable[[Scope], None] = lambda scope: None,
    ) -> None:
        self._scope, self._policy = scope, policy
        self._while_open, self._unblock = while_open, unblock
        uses = 1 if policy.is_lazy else None
        self.missing = {key: Missing(label, uses) for key, label in labels.items()}
        self._attempts = 0
        # Ranks that differ here would wait for each other in different votes.
        options = f"lazy={policy.is_lazy}, skips={policy.skips}"
        self._key = scope.agree(f"the sizes {[*labels.values()]} ({options})").key
        self.entry = Entry(ResourceInfo(KIND, name, 0, scope.name), [NO_WORK])
        scope.add(self.entry)
        scope.reserved_labels.update(reserved := [*labels.values()])
        self.entry.on_close.append(lambda: scope.reserved_labels.difference_update(reserved))
        if policy.is_lazy:
            events.info("sizes.deferred", session=scope.name, labels=reserved)

    @property
    def can_capture(self) -> bool:
        """Whether an attempt may start: no other session is open, and no capture runs."""
        scope, current = self._scope, current_scope()
        is_serving = current is None and scope.state is scope.root.state is State.COMMITTED
        is_free = self.entry.is_live and (is_serving or current is scope)
        return is_free and not scope.device.is_capturing()

    def count_use(self, key: _Key) -> bool:
        """Count a step that lacks this size's graph, and return whether a capture is due."""
        size = self.missing[key]
        if size.uses_left:
            size.uses_left -= 1
        return size.uses_left == 0

    def capture(
        self,
        key: _Key,
        job: Callable[[ExitStack], object],
        on_commit: Callable[[], object] = lambda: None,
    ) -> None:
        """Run ``job`` as an `Attempt`, whose ``undo`` it gets.

        Raises:
            BaseException: The job's own error, or `CaptureAborted`, unless the policy skips it.
        """
        scope, size, began = self._scope, self.missing[key], time.monotonic()
        where = {"session": scope.name, "graph": size.label, "late": scope.state is not State.OPEN}

        def settle(failure: Failure | None) -> None:
            fields = where | {"seconds": time.monotonic() - began}
            if failure is not None:
                self._skip_or_raise(size, *failure, fields)
                return
            del self.missing[key]
            on_commit()
            events.info("size.captured", **fields)

        scope.raise_if_failed()
        self._attempts += 1
        size.uses_left = None
        votes = f"{self._key}/{self._attempts}"
        attempt = Attempt(scope, size.label, votes, self._unblock, self._is_skipped, settle)
        with self._while_open(), attempt:
            attempt.meet()
            job(attempt.undo)

    def _is_short(self, abort: Abort) -> bool:
        return self._policy.is_lazy and bool(_OUT_OF_MEMORY.search(abort.reason))

    def _is_skipped(self, abort: Abort) -> bool:
        """Decide by the abort, which is the same on all ranks."""
        is_misuse = abort.error_type == UsageError.__name__
        return (self._policy.skips or self._is_short(abort)) and not is_misuse

    def _skip_or_raise(
        self, size: Missing, error: BaseException, abort: Abort, where: Mapping[str, object]
    ) -> None:
        if self._is_short(abort) and size.failures < len(RETRY_AFTER):
            size.uses_left = RETRY_AFTER[size.failures]
        size.failures += 1
        until = f"for their next {size.uses_left} steps" if size.uses_left else "from now on"
        message = (
            f"graph {size.label!r} of {self._scope.name!r} is rolled back on all ranks, and its "
            f"batches run eagerly {until}: {abort.reason}"
        )
        if not self._is_skipped(abort):
            events.error("size.refused", message, reason=abort.reason, culprit=abort.rank, **where)
            raise error
        events.warning("size.skipped", message, reason=abort.reason, culprit=abort.rank, **where)
