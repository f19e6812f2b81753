"""The ranks that check a graph together, and their exchanges through the group's store."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from graphlife.core import events
from graphlife.core.consensus.manifest import Ranks
from graphlife.core.consensus.sequence import culprit_among, name_ranks
from graphlife.core.consensus.store_group import STORE_TIMEOUT
from graphlife.core.consensus.store_vote import Json, StoreVote
from graphlife.core.deadline import GRACE, Deadline, in_background
from graphlife.core.errors import ChannelBroken, summarize
from graphlife.core.scope import Scope

_REMEDY = "Make every rank run the same graphs in the same order, and restart them"


class Absent(Exception):
    """Some ranks did not come to an exchange in time."""

    def __init__(self, ranks: list[int]) -> None:
        self.ranks = ranks


class Peers:
    """One for each group of ranks in an outermost session.

    Attributes:
        steps: How many collective steps they have run, which each of them counts alike.
        failure: Why they are out of step for good, and the rank to blame.
    """

    def __init__(self, root: Scope, ranks: Ranks) -> None:
        self.ranks = ranks
        self.rank = root.store_group.rank
        self.steps = 0
        self.failure: tuple[str, int | None] | None = None
        self._session = root.name
        self._store_group = root.store_group
        self._key = f"{root.sequence.key}/checks/{ranks}"
        self._meetings = 0

    @classmethod
    def of(cls, scope: Scope, ranks: Ranks) -> "Peers":
        known: _ByRanks = scope.root.attached.setdefault(_ByRanks, _ByRanks())
        return known.get(ranks) or known.setdefault(ranks, cls(scope.root, ranks))

    def key_for(self, occasion: str | None) -> str:
        """Return the key of a meeting. With no ``occasion``, it is the next that all must join.

        Those are numbered, so ranks that have drifted apart still meet, and find that out.
        """
        self._meetings += occasion is None
        return f"{self._key}/{self._meetings if occasion is None else repr(occasion)}"

    def exchange(
        self,
        key: str,
        value: object,
        seconds: float,
        meanwhile: Callable[[], object] | None = None,
        is_required: bool = True,
    ) -> dict[int, Any]:
        """Return every rank's value, or raise `Absent` on all.

        If the others are slow to come, ``meanwhile`` is called again and again. It may raise.
        Unless the exchange ``is_required``, a store that has gone counts as absent ranks.
        """
        if len(self.ranks) == 1:
            return {self.rank: value}
        vote = StoreVote(self._store_group, self.ranks, key, is_read_by_all=False)
        is_over = False
        cast = functools.partial(
            vote.vote, {"value": value}, _tally, Deadline(seconds), _absent, lambda: is_over
        )

        def keep_busy() -> bool:
            if meanwhile is not None:
                meanwhile()
            return False

        future = in_background(cast)
        try:
            if not Deadline(GRACE).wait(future):
                Deadline(seconds + 3 * STORE_TIMEOUT).wait(future, keep_busy)
        finally:
            is_over = True
        try:
            outcome = future.result(timeout=3 * STORE_TIMEOUT)
        except (RuntimeError, TimeoutError) as error:
            if not is_required:
                raise Absent([]) from error
            self.fail(f"the group's store does not answer ({summarize(error)}). Restart all ranks")
        if "absent" in outcome:
            raise Absent(outcome["absent"])
        if len(values := dict(outcome["values"])) == len(self.ranks):
            vote.track_readers()  # only now, since a rank that has not come may never read it
        return values

    def interrupt(self, key: str, value: object) -> None:
        """End an exchange at once, with this rank's value alone."""
        if len(self.ranks) > 1:
            vote = StoreVote(self._store_group, self.ranks, key, is_read_by_all=False)
            vote.propose({"values": [(self.rank, value)]})

    def fail_absent(self, absent: Absent, what: str, seconds: float) -> NoReturn:
        names = name_ranks(absent.ranks) or "a rank"
        culprit = culprit_among(absent.ranks)
        self.fail(f"{names} did not come to {what} in {seconds:g} s. {_REMEDY}", culprit)

    def require_one_place(self, places: dict[int, str]) -> None:
        if len(set(places.values())) > 1:
            each = ", ".join(f"rank {rank} is in {place}" for rank, place in places.items())
            self.fail(f"the ranks are in different graphs: {each}. {_REMEDY}")

    def fail(self, message: str, culprit: int | None = None) -> NoReturn:
        """Raise, now and at each later step."""
        if self.failure is None:
            self.failure = message, culprit
            events.error("check.failed", f"{message}.", session=self._session, culprit=culprit)
        raise ChannelBroken(f"{message}.", culprit)


class _ByRanks(dict[Ranks, Peers]):
    """Attached to an outermost scope."""


def _tally(votes: dict[int, Json]) -> Json:
    return {"values": [(rank, vote["value"]) for rank, vote in votes.items()]}


def _absent(missing: list[int]) -> Json:
    return {"absent": missing}
