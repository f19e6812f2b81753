"""One decision in the group's ``Store``, at a constant number of operations per rank.

Each rank appends its vote and steps a counter. The last to arrive tallies the votes. A rank that
fails or runs out of patience proposes an outcome instead. Every outcome is written by
compare-and-set, so the first one stands for all. The last rank to read it deletes the keys.
"""

import datetime
import json
from collections.abc import Callable
from typing import Any

from graphlife._torch_compat import Store
from graphlife.core import events, faults
from graphlife.core.consensus.store_group import STORE_TIMEOUT, StoreGroup
from graphlife.core.deadline import Deadline
from graphlife.core.errors import summarize
from graphlife.core.identity import process_id

Json = dict[str, Any]
Tally = Callable[[dict[int, Json]], Json]

# The counter holds arrivals below this value, and departures in multiples of it.
_DEPARTURE = 1 << 24


class StoreVote:
    """``is_read_by_all`` is false where a rank that fails may never come to this ballot.

    Attributes:
        trouble: What broke this rank's connection while it voted.
    """

    def __init__(
        self,
        store_group: StoreGroup,
        ranks: tuple[int, ...],
        key: str,
        *,
        is_read_by_all: bool = True,
    ) -> None:
        self.key = key
        self.trouble: str | None = None
        self._is_read_by_all = is_read_by_all
        self._store_group = store_group
        self._ranks = ranks
        self._votes = f"{key}/votes"
        self._counter = f"{key}/counter"
        self._decision = f"{key}/outcome"
        self._outcome: Json | None = None

    def vote(
        self,
        vote: Json,
        tally: Tally,
        deadline: Deadline,
        otherwise: Callable[[list[int]], Json],
        give_up: Callable[[], bool] = lambda: False,
    ) -> Json:
        """Vote and wait. If the wait ends first, propose ``otherwise(missing ranks)``."""

        def take_part(store: Store) -> None:
            self._cast(store, vote, tally)
            # Longer than the deadline: the proposal below ends this wait, without torch's noise.
            patience = datetime.timedelta(seconds=deadline.seconds + 2 * STORE_TIMEOUT)
            store.wait([self._decision], patience)
            faults.reach("ballot.read")
            self._read_and_leave(store, store.get(self._decision))

        waiting = self._store_group.start(take_part)
        deadline.wait(waiting, give_up)
        if waiting.done() and (error := waiting.exception()) is not None:
            # The vote may have been counted, so only the store can say what was decided.
            self.trouble = summarize(error).splitlines()[0]
            events.info("store.retried", key=self.key, error=self.trouble)
            return self.propose(otherwise([]))
        if self._outcome is None:
            self._call_off(otherwise)
            Deadline(STORE_TIMEOUT).wait(waiting)
        return self._result()

    def propose(self, outcome: Json) -> Json:
        """Propose ``outcome`` without waiting for anybody, and return the one that stands."""
        self._store_group.call(
            lambda store: self._read_and_leave(store, self._propose(store, outcome))
        )
        return self._result()

    def arrive(self) -> None:
        """Enter a barrier that nobody can call off. Repeating it is harmless."""
        self._store_group.call(lambda store: self._cast(store, {}, lambda votes: {}))

    def all_arrived(self, deadline: Deadline) -> bool:
        """Wait at the barrier. After a false answer the wait can be taken up again."""

        def passed(store: Store) -> bool:
            if self._outcome is None and (outcome := _get_now(store, self._decision)):
                self._read_and_leave(store, outcome)
            return self._outcome is not None

        if not deadline.poll(lambda: self._store_group.call(passed)):
            return False
        self._result()
        return True

    def peek(self) -> Json | None:
        """The outcome of a ballot that this rank has yet to take part in."""
        if not self._store_group.call(lambda store: store.check([self._decision])):
            return None  # `_get_now` would have woken those who wait for it
        outcome = self._store_group.call(lambda store: _get_now(store, self._decision))
        return json.loads(outcome) if outcome else None

    def missing(self) -> list[int]:
        votes = self._store_group.call(self._read_votes)
        return [rank for rank in self._ranks if rank not in votes]

    def _call_off(self, otherwise: Callable[[list[int]], Json]) -> None:
        """Whatever the waiting thread reads meanwhile comes first.

        Once it has left, the keys or the store may be gone, and a proposal would win or fail in a
        ballot that is over.
        """
        try:
            proposal = otherwise(self.missing())
            standing = self._store_group.call(lambda store: self._propose(store, proposal))
        except RuntimeError:
            if self._outcome is None:
                raise
        if self._outcome is None:
            self._outcome = json.loads(standing)

    def _result(self) -> Json:
        if self._is_read_by_all:
            self._store_group.track_unread(self._counter)
        return self._outcome or {}

    def _cast(self, store: Store, vote: Json, tally: Tally) -> None:
        store.append(self._votes, json.dumps([self._store_group.rank, vote]) + "\n")  # type: ignore[attr-defined]
        faults.reach("ballot.count")
        arrivals = store.add(self._counter, 1) % _DEPARTURE
        faults.reach("ballot.tally")
        if arrivals >= len(self._ranks):
            votes = self._read_votes(store)
            if len(votes) == len(self._ranks):  # a repeated arrival counts twice above
                self._propose(store, tally(votes))

    def _read_votes(self, store: Store) -> dict[int, Json]:
        lines = _get_now(store, self._votes).splitlines()
        return dict(sorted((json.loads(line) for line in lines), key=lambda vote: vote[0]))

    def _propose(self, store: Store, outcome: Json) -> bytes:
        """The signature lets a report tell which logs are of one run, whatever their clocks say."""
        signed = {**outcome, "decider": process_id()}
        return store.compare_set(self._decision, "", json.dumps(signed))

    def _read_and_leave(self, store: Store, outcome: bytes) -> None:
        self._outcome = json.loads(outcome)
        try:
            if store.add(self._counter, _DEPARTURE) // _DEPARTURE == len(self._ranks):
                for key in (self._votes, self._decision, self._counter):
                    store.delete_key(key)
        except RuntimeError as error:  # the outcome is known; only the tidying is lost
            events.info("store.untidy", key=self.key, error=summarize(error))


def _get_now(store: Store, key: str) -> bytes:
    """Empty if there is no such key. ``get`` would block, even straight after a ``check``.

    A ``TCPStore`` ends every ``wait`` for that key, even if it is not there.
    """
    value = store.compare_set(key, "-", "-")
    return b"" if value == b"-" else value
