"""The votes of one transaction, which all ranks go through in lockstep.

Opening a channel, committing and failing each use the next vote, so every rank's n-th vote has the
same keys. A rank that fails therefore answers its peers wherever they wait, and ranks that have
drifted apart meet and find out, instead of each waiting on a key of its own.
"""

import collections
import functools
import itertools
import socket
import time
from collections.abc import Hashable, Iterator
from typing import Any, Self

import attrs

from graphlife.core import events, interrupts
from graphlife.core.consensus import manifest
from graphlife.core.consensus.manifest import Item, Manifest, Ranks
from graphlife.core.consensus.store_group import STORE_TIMEOUT, StoreGroup
from graphlife.core.consensus.store_vote import Json, StoreVote
from graphlife.core.deadline import Deadline
from graphlife.core.errors import summarize

Path = tuple[str, ...]
"""The names of a session and of those around it, outermost first."""
_ABORT_KEYS = ("scope", "rank", "reason", "absent", "error")  # `Abort`'s fields in the store


@attrs.frozen
class Abort:
    """The decision to roll back the session at ``path``, and all sessions inside it."""

    path: Path = attrs.field(converter=tuple[str, ...])
    rank: int | None  # the rank to blame, if one can be named
    reason: str
    timed_out: Ranks = attrs.field(default=(), converter=tuple[int, ...])
    error_type: str | None = None

    @classmethod
    def raised(cls, path: Path, rank: int, error: BaseException) -> Self:
        reason = f"rank {rank} failed with {summarize(error)}"
        return cls(path, rank, reason, error_type=type(error).__name__)

    def covers(self, path: Path) -> bool:
        return path[: len(self.path)] == self.path

    def as_outcome(self) -> Json:
        return {"abort": dict(zip(_ABORT_KEYS, attrs.astuple(self), strict=True))}


@attrs.frozen
class Agreed:
    """A vote that passed: every rank's payload, and a store key that is unique to this vote."""

    payloads: dict[int, Any]
    key: str


class StoreLost(Abort):
    """This rank could not read the outcome, so its peers may have read a different one."""


class VoteSequence:
    """The numbered votes of some ranks. A subgroup's sequence has the larger group's as parent."""

    def __init__(
        self, store_group: StoreGroup, ranks: Ranks, key: str, parent: Self | None = None
    ) -> None:
        self.store_group = store_group
        self.ranks = ranks
        self.key = key
        self._parent = parent
        self._votes_used = 0
        self._subgroups: dict[Ranks, VoteSequence] = {}

    def among(self, ranks: Ranks) -> "VoteSequence":
        """Return a subgroup's sequence. It restarts after each vote here, so it cannot drift."""
        if ranks == self.ranks:
            return self
        key = f"{self.key}/{self._votes_used}/{ranks}"
        return self._subgroups.setdefault(ranks, VoteSequence(self.store_group, ranks, key, self))

    def detach(self) -> None:
        """Ignore the parent's aborts from now on, since the transaction has committed."""
        self._parent = None

    def agree(
        self,
        path: Path,
        purpose: str,
        payload: object,
        items: Manifest | list[Item],
        deadline: Deadline,
        settings: dict[str, str] | None = None,
    ) -> Agreed | Abort:
        """Wait until all ranks are at the same ``purpose``, with the same manifest.

        Each of ``settings`` must be equal on the ranks that have it.
        """
        store_vote, rank = self._next_vote(), self.store_group.rank
        if len(self.ranks) == 1:
            return Agreed({rank: payload}, store_vote.key)
        items = items if isinstance(items, Manifest) else Manifest(items)
        vote = {
            "path": path,
            "purpose": purpose,
            "payload": payload,
            "settings": settings or {},
            "expires": (socket.gethostname(), time.time() + deadline.remaining),
            "digest": items.digest(self.ranks),
            "subgroups": [(ranks, items.digest(ranks)) for ranks in items.subgroups(self.ranks)],
        }
        where = {"session": "/".join(path), "purpose": purpose, "ballot": store_vote.key}
        events.info("vote.cast", digest=vote["digest"], ranks=self.ranks, **where)

        def if_undecided(missing: list[int]) -> Json:
            if store_vote.connection_error is not None:
                reason = f"rank {rank} failed in {purpose} with {store_vote.connection_error}"
                return Abort(path, rank, reason).as_outcome()
            if (parent := self._parent_abort(path)) is None:
                return self._timeout_abort(path, purpose, missing, deadline.seconds).as_outcome()
            if missing and {rank, *missing} <= {*parent.timed_out}:
                # The parent group blames this rank too, but it was only waiting for the others.
                reason = f"{name_ranks(missing)} had not reached {purpose} when {parent.reason}"
                return Abort(parent.path, culprit_among(missing), reason, missing).as_outcome()
            return parent.as_outcome()

        def tally(votes: dict[int, Json]) -> Json:
            # A rank that timed out on a stopped store has left without withdrawing its vote.
            return if_undecided([rank]) if _has_expired(votes) else _tally(votes)

        give_up = functools.partial(self._parent_has_aborted, path)
        try:
            outcome = store_vote.vote(vote, tally, deadline, if_undecided, give_up)
            if "abort" not in outcome:
                self.store_group.timed_out_ranks -= set(self.ranks)
                events.info("vote.decided", agreed=True, decider=outcome["decider"], **where)
                return Agreed(dict(outcome.get("payloads", ())), store_vote.key)
            abort = self._read_abort(outcome)
            if "compare" in outcome:
                abort = self._explain_mismatch(abort, store_vote.key, items, **outcome["compare"])
        except RuntimeError as error:
            abort = self._store_lost(path, error)
            events.info("vote.unknown", agreed=False, **_event_fields(abort, {}), **where)
        else:
            events.info("vote.decided", agreed=False, **_event_fields(abort, outcome), **where)
        return abort

    def post_abort(self, abort: Abort) -> Abort:
        """Post ``abort`` without waiting for peers. Return the first abort that covers its path."""
        self.store_group.timed_out_ranks |= set(abort.timed_out) - {self.store_group.rank}
        if len(self.ranks) == 1:
            return abort
        try:
            while True:  # a peer may have aborted nested sessions that this rank never entered
                store_vote = self._next_vote()
                first = self._read_abort(outcome := store_vote.propose(abort.as_outcome()))
                is_ours = first.covers(abort.path)
                event = "vote.vetoed" if is_ours else "vote.skipped"
                where = {"session": "/".join(first.path), "ballot": store_vote.key}
                events.info(event, **_event_fields(first, outcome), **where)
                if is_ours:
                    return first
        except RuntimeError as error:
            return self._store_lost(abort.path, error)

    def peek_abort(self, path: Path) -> Abort | None:
        """Return a peer's abort of ``path`` from a vote that this rank has not reached yet."""
        try:
            return self._peek_abort(path) if len(self.ranks) > 1 else self._parent_abort(path)
        except RuntimeError as error:
            return self._store_lost(path, error)

    def await_any(self, peers: set[int], deadline: Deadline) -> bool:
        """Return whether one of ``peers`` reaches the next vote in time, without using it up."""
        vote = self._vote_at(self._votes_used + 1)
        try:
            return deadline.poll(lambda: bool(vote.peek() or peers.difference(vote.missing())))
        except RuntimeError as error:
            events.info("store.silent", error=summarize(error))
            return False

    def _next_vote(self) -> StoreVote:
        self._subgroups.clear()
        self._votes_used += 1
        return self._vote_at(self._votes_used)

    def _vote_at(self, number: int) -> StoreVote:
        key = f"{self.key}/{number}"
        return StoreVote(self.store_group, self.ranks, key, is_read_by_all=self._parent is None)

    def _read_abort(self, outcome: Json) -> Abort:
        abort = _abort_in(outcome)
        self.store_group.timed_out_ranks |= set(abort.timed_out) - {self.store_group.rank}
        return abort

    def _parent_abort(self, path: Path) -> Abort | None:
        """Return the parent's abort. A peer posts there if it fails before it joins a subgroup."""
        return None if self._parent is None else self._parent._peek_abort(path)

    def _parent_has_aborted(self, path: Path) -> bool:
        """Poll the parent. A store error counts as False, since this rank's vote is still cast."""
        try:
            return not self.store_group.has_failed and self._parent_abort(path) is not None
        except RuntimeError as error:
            events.info("store.silent", error=summarize(error))
            return False

    def _peek_abort(self, path: Path) -> Abort | None:
        covering = (abort for abort in self._posted_aborts() if abort.covers(path))
        return next(covering, None) or self._parent_abort(path)

    def _posted_aborts(self) -> Iterator[Abort]:
        for number in itertools.count(self._votes_used + 1):
            if (outcome := self._vote_at(number).peek()) is None:
                return
            yield _abort_in(outcome)  # only an abort is decided without this rank

    def _timeout_abort(self, path: Path, purpose: str, missing: list[int], timeout: float) -> Abort:
        rank, names = self.store_group.rank, name_ranks(missing)
        if interrupts.deferred_since() is not None:
            return Abort(path, rank, f"rank {rank} was interrupted")
        late = f"{names} did not reach" if missing else "a rank did not finish its vote on"
        reason = (
            f"{late} {purpose} in {timeout:g} s. See in its log whether it died, hangs or "
            "uses another name; if it is only slow, raise the timeout"
        )
        return Abort(path, culprit_among(missing), reason, missing)

    def _store_lost(self, path: Path, error: BaseException) -> Abort:
        self.store_group.timed_out_ranks |= set(self.ranks) - {self.store_group.rank}
        reason = (
            f"the group's store does not answer ({summarize(error).splitlines()[0]}). "
            "See why its host, usually rank 0, stopped, and restart all ranks"
        )
        return StoreLost(path, None, reason)

    def _explain_mismatch(
        self, abort: Abort, key: str, items: Manifest, pair: list[int], ranks: list[int]
    ) -> Abort:
        """Say where the manifests differ. Votes carry only digests, so two ranks send theirs."""
        mine = items.lines(tuple(ranks)) if self.store_group.rank in pair else []
        outcome = StoreVote(self.store_group, self.ranks, f"{key}/difference").vote(
            {"view": mine},
            lambda votes: {"found": manifest.first_difference({r: votes[r]["view"] for r in pair})},
            Deadline(STORE_TIMEOUT),
            lambda missing: {"found": None},
        )
        found = f": {outcome['found']}" if outcome["found"] else ""
        remedy = "Make every rank run the same graphs and collectives in the same order"
        return attrs.evolve(abort, reason=f"{abort.reason}{found}. {remedy}")


def name_ranks(ranks: list[int]) -> str:
    return ", ".join(f"rank {rank}" for rank in ranks)


def _abort_in(outcome: Json) -> Abort:
    return Abort(*(outcome["abort"][key] for key in _ABORT_KEYS))


def culprit_among(ranks: list[int]) -> int | None:
    """Blame a missing rank only if it is the only one. Of several, some may just be waiting."""
    return ranks[0] if len(ranks) == 1 else None


def _event_fields(abort: Abort, outcome: Json) -> Json:
    return {
        "decider": outcome.get("decider"),
        "culprit": abort.rank,
        "reason": abort.reason,
        "absent": abort.timed_out,
        "differs": "compare" in outcome,
    }


def _has_expired(votes: dict[int, Json]) -> bool:
    """Return whether a voter's timeout has passed. Other hosts' clocks may be off, so skip them."""
    host, now = socket.gethostname(), time.time()
    return any(vote["expires"][0] == host and vote["expires"][1] < now for vote in votes.values())


def _tally(votes: dict[int, Json]) -> Json:
    """Return an abort if ranks differ in session, purpose, manifest or settings; else payloads."""
    places = {rank: (tuple(vote["path"]), vote["purpose"]) for rank, vote in votes.items()}
    paths = [path for path, _ in places.values()]
    columns = zip(*paths, strict=False)
    common = tuple(names[0] for names in itertools.takewhile(lambda n: len(set(n)) == 1, columns))

    def mismatch(pair: tuple[int, int], culprit: int | None, ranks: Ranks, reason: str) -> Json:
        compare = {"pair": pair, "ranks": ranks}
        return {**Abort(common, culprit, reason).as_outcome(), "compare": compare}

    if split := _odd_one_out(places):
        at = (f"rank {r} is at {places[r][1]} in {'/'.join(places[r][0])!r}" for r in split[0])
        return mismatch(*split, tuple(votes), " while ".join(at))

    digests: dict[Ranks, dict[int, str]] = collections.defaultdict(dict)
    everyone = digests[tuple(votes)]
    for rank, vote in votes.items():
        everyone[rank] = vote["digest"]
        for ranks, digest in vote["subgroups"]:
            digests[tuple(ranks)][rank] = digest
    for ranks, reported in digests.items():
        if split := _odd_one_out({rank: reported.get(rank) for rank in ranks}):
            return mismatch(*split, ranks, "the ranks recorded different work")

    for name in sorted({name for vote in votes.values() for name in vote["settings"]}):
        values = {r: v["settings"][name] for r, v in votes.items() if name in v["settings"]}
        if split := _odd_one_out(values):
            found = " but ".join(f"{values[rank]} on rank {rank}" for rank in split[0])
            reason = f"{name} is {found}. Give it one value on all ranks, and restart them"
            return Abort(common, split[1], reason).as_outcome()

    payloads = [(rank, vote["payload"]) for rank, vote in votes.items()]
    return {"payloads": [pair for pair in payloads if pair[1] is not None]}


def _odd_one_out(values: dict[int, Any]) -> tuple[tuple[int, int], int | None] | None:
    """Return two ranks whose values differ, and the one to blame if a majority agrees."""
    counts: collections.Counter[Hashable] = collections.Counter(values.values())
    common, count = counts.most_common(1)[0]
    if count == len(values):
        return None
    usual = next(rank for rank, value in values.items() if value == common)
    odd = next(rank for rank, value in values.items() if value != common)
    return (usual, odd), odd if 2 * count > len(values) else None
