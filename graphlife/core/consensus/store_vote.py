"""One vote in the group's ``Store``, at a constant number of operations per rank.

Each rank appends its vote and increments a counter. The last to arrive tallies the votes. A rank
that fails or times out proposes an outcome instead. Every outcome is written by compare-and-set,
so the first one holds for all ranks. The last rank to read it deletes the three keys.
"""

import datetime
import json
from collections.abc import Callable
from typing import Any

from graphlife._torch_compat import Store
from graphlife.core import events, faults
from graphlife.core.consensus.manifest import Ranks
from graphlife.core.consensus.store_group import STORE_TIMEOUT, StoreGroup
from graphlife.core.deadline import Deadline
from graphlife.core.errors import summarize
from graphlife.core.identity import process_id

Json = dict[str, Any]
Tally = Callable[[dict[int, Json]], Json]

# The counter holds arrivals below this value, and departures in multiples of it.
_DEPARTURE = 1 << 24


class StoreVote:
    """This rank's side of one vote, or of one barrier.

    ``is_read_by_all`` is False where a rank that fails may never reach this vote.
    ``connection_error`` says what broke this rank's connection while it voted, if anything.
    """

    def __init__(
        self, store_group: StoreGroup, ranks: Ranks, key: str, *, is_read_by_all: bool = True
    ) -> None:
        self.key = key
        self.connection_error: str | None = None
        self._is_read_by_all = is_read_by_all
        self._store_group = store_group
        self._ranks = ranks
        self._votes_key = f"{key}/votes"
        self._counter_key = f"{key}/counter"
        self._outcome_key = f"{key}/outcome"
        self._outcome: Json | None = None

    def vote(
        self,
        vote: Json,
        tally: Tally,
        deadline: Deadline,
        if_undecided: Callable[[list[int]], Json],
        give_up: Callable[[], bool] = lambda: False,
    ) -> Json:
        """Vote and return the outcome. If none comes, propose ``if_undecided(missing ranks)``."""

        def vote_and_read(store: Store) -> None:
            self._cast(store, vote, tally)
            # Outlast the deadline, so that our proposal ends this wait and torch logs no timeout.
            timeout = datetime.timedelta(seconds=deadline.seconds + 2 * STORE_TIMEOUT)
            store.wait([self._outcome_key], timeout)
            faults.reach("ballot.read")
            self._read_and_leave(store, store.get(self._outcome_key))

        future = self._store_group.start(vote_and_read)
        deadline.wait(future, give_up)
        if future.done() and (error := future.exception()) is not None:
            # The vote may have been counted, so only the store can say what was decided.
            self.connection_error = summarize(error).splitlines()[0]
            events.info("store.retried", key=self.key, error=self.connection_error)
            return self.propose(if_undecided([]))
        if self._outcome is None:
            self._stop_waiting(if_undecided)
            Deadline(STORE_TIMEOUT).wait(future)
        return self._result()

    def propose(self, outcome: Json) -> Json:
        """Propose ``outcome`` without waiting for peers, and return the outcome that won."""
        self._store_group.call(
            lambda store: self._read_and_leave(store, self._propose(store, outcome))
        )
        return self._result()

    def arrive(self) -> None:
        """Use this vote as a barrier that no rank can abort. Repeating the call is harmless."""
        self._store_group.call(lambda store: self._cast(store, {}, lambda votes: {}))

    def all_arrived(self, deadline: Deadline) -> bool:
        """Wait at the barrier. Return False on timeout, after which the wait can be retried."""

        def passed(store: Store) -> bool:
            if self._outcome is None and (outcome := _get_now(store, self._outcome_key)):
                self._read_and_leave(store, outcome)
            return self._outcome is not None

        if not deadline.poll(lambda: self._store_group.call(passed)):
            return False
        self._result()
        return True

    def peek(self) -> Json | None:
        """Return the outcome, if there is one yet, without voting."""
        if not self._store_group.call(lambda store: store.check([self._outcome_key])):
            return None  # `_get_now` would wake the ranks that wait for the key
        outcome = self._store_group.call(lambda store: _get_now(store, self._outcome_key))
        return json.loads(outcome) if outcome else None

    def missing(self) -> list[int]:
        votes = self._store_group.call(self._read_votes)
        return [rank for rank in self._ranks if rank not in votes]

    def track_readers(self) -> None:
        """Have rank 0, which usually hosts the store, stay until all have read the outcome."""
        self._store_group.track_unread(self._counter_key)

    def _stop_waiting(self, if_undecided: Callable[[list[int]], Json]) -> None:
        """Propose an outcome, but prefer the one that the voting thread reads meanwhile.

        Once that thread has left, the keys or the store may be gone, and a proposal would win or
        fail in a vote that is over.
        """
        try:
            proposal = if_undecided(self.missing())
            winner = self._store_group.call(lambda store: self._propose(store, proposal))
        except RuntimeError:
            if self._outcome is None:
                raise
        if self._outcome is None:
            self._outcome = json.loads(winner)

    def _result(self) -> Json:
        if self._is_read_by_all:
            self.track_readers()
        return self._outcome or {}

    def _cast(self, store: Store, vote: Json, tally: Tally) -> None:
        store.append(self._votes_key, json.dumps([self._store_group.rank, vote]) + "\n")  # type: ignore[attr-defined]
        faults.reach("ballot.count")
        arrivals = store.add(self._counter_key, 1) % _DEPARTURE
        faults.reach("ballot.tally")
        if arrivals >= len(self._ranks):
            votes = self._read_votes(store)
            if len(votes) == len(self._ranks):  # a repeated arrival counts twice above
                self._propose(store, tally(votes))

    def _read_votes(self, store: Store) -> dict[int, Json]:
        lines = _get_now(store, self._votes_key).splitlines()
        return dict(sorted((json.loads(line) for line in lines), key=lambda vote: vote[0]))

    def _propose(self, store: Store, outcome: Json) -> bytes:
        # The decider lets a report tell which logs are of one run, whatever their clocks say.
        signed = {**outcome, "decider": process_id()}
        return store.compare_set(self._outcome_key, "", json.dumps(signed))

    def _read_and_leave(self, store: Store, outcome: bytes) -> None:
        self._outcome = json.loads(outcome)
        try:
            if store.add(self._counter_key, _DEPARTURE) // _DEPARTURE == len(self._ranks):
                for key in (self._votes_key, self._outcome_key, self._counter_key):
                    store.delete_key(key)
        except RuntimeError as error:  # the outcome is known; only the keys stay behind
            events.info("store.untidy", key=self.key, error=summarize(error))


def _get_now(store: Store, key: str) -> bytes:
    """Return a key's value, or ``b""``. ``get`` could block, even straight after a ``check``.

    On a ``TCPStore`` this wakes every ``wait`` for that key, even if the key does not exist.
    """
    value = store.compare_set(key, "-", "-")
    return b"" if value == b"-" else value
