"""The ballots of one transaction, in lockstep.

Opening a channel, committing and failing each take the next round, so every rank's n-th round is
the same ballot. A rank that fails therefore answers its peers wherever they wait, and ranks that
have drifted apart meet and find out, instead of each waiting on a key of its own.
"""

import collections
import itertools
import socket
import time
from collections.abc import Hashable, Iterator
from typing import Any, Self

import attrs

from graphlife.core import events, interrupts
from graphlife.core.consensus import manifest
from graphlife.core.consensus.manifest import Item, Ranks
from graphlife.core.consensus.store_group import STORE_TIMEOUT, StoreGroup
from graphlife.core.consensus.store_vote import Json, StoreVote
from graphlife.core.deadline import Deadline
from graphlife.core.errors import summarize

Path = tuple[str, ...]


@attrs.frozen
class Abort:
    """The decision to roll back the ``CaptureSession`` at ``scope``, and all inside it."""

    scope: Path = attrs.field(converter=tuple[str, ...])
    rank: int | None
    reason: str
    absent: Ranks = attrs.field(default=(), converter=tuple[int, ...])

    def covers(self, path: Path) -> bool:
        return path[: len(self.scope)] == self.scope

    def as_outcome(self) -> Json:
        return {"abort": attrs.asdict(self)}


@attrs.frozen
class Agreed:
    """Every rank's payload, and a store key that only these ranks and this round have."""

    payloads: dict[int, Any]
    key: str


class StoreLost(Abort):
    """This rank could not learn the outcome, so its peers may have read another."""


class VoteSequence:
    def __init__(
        self, store_group: StoreGroup, ranks: Ranks, key: str, wider: Self | None = None
    ) -> None:
        self.store_group = store_group
        self.ranks = ranks
        self._key = key
        self._wider = wider
        self._taken = 0
        self._narrower: dict[Ranks, VoteSequence] = {}

    def among(self, ranks: Ranks) -> "VoteSequence":
        """The rounds of a subgroup. They start afresh after each of ours, so they cannot drift."""
        if ranks == self.ranks:
            return self
        key = f"{self._key}/{self._taken}/{ranks}"
        return self._narrower.setdefault(ranks, VoteSequence(self.store_group, ranks, key, self))

    def detach(self) -> None:
        """The transaction has committed, so nothing that the wider group decides undoes it."""
        self._wider = None

    def agree(
        self,
        path: Path,
        purpose: str,
        payload: object,
        items: list[Item],
        deadline: Deadline,
        settings: dict[str, str] | None = None,
    ) -> Agreed | Abort:
        """Wait until all ranks are at the same ``purpose``, with the same manifest.

        Each of ``settings`` must be equal on the ranks that have it.
        """
        ballot = self._next()
        if len(self.ranks) == 1:
            return Agreed({self.store_group.rank: payload}, ballot.key)
        vote = {
            "path": path,
            "purpose": purpose,
            "payload": payload,
            "settings": settings or {},
            "expires": (socket.gethostname(), time.time() + deadline.remaining),
            "digest": manifest.digest(manifest.view(items, self.ranks)),
            "subgroups": [
                (ranks, manifest.digest(manifest.view(items, ranks)))
                for ranks in manifest.subgroups(items, self.ranks)
            ],
        }
        where = {"session": "/".join(path), "purpose": purpose, "ballot": ballot.key}
        events.info("vote.cast", digest=vote["digest"], ranks=self.ranks, **where)

        def otherwise(missing: list[int]) -> Json:
            if ballot.trouble is not None:
                reason = f"rank {self.store_group.rank} failed in {purpose} with {ballot.trouble}"
                return Abort(path, self.store_group.rank, reason).as_outcome()
            if (wider := self._wider_abort(path)) is None:
                return self._impatience(path, purpose, missing, deadline).as_outcome()
            if missing and {self.store_group.rank, *missing} <= {
                *wider.absent
            }:  # it only waited for them
                reason = f"{name_ranks(missing)} had not reached {purpose} when {wider.reason}"
                return Abort(wider.scope, _sole(missing), reason, missing).as_outcome()
            return wider.as_outcome()

        def tally(votes: dict[int, Json]) -> Json:
            # A voter that could not reach a stopped store has left without withdrawing its vote.
            return otherwise([self.store_group.rank]) if _has_expired(votes) else _tally(votes)

        try:
            outcome = ballot.vote(vote, tally, deadline, otherwise, lambda: self._is_moot(path))
            if "abort" not in outcome:
                self.store_group.timed_out_ranks -= set(self.ranks)
                events.info("vote.decided", agreed=True, decider=outcome["decider"], **where)
                return Agreed(dict(outcome.get("payloads", ())), ballot.key)
            abort = self._heard(outcome)
            if "compare" in outcome:
                abort = self._explain(abort, ballot.key, items, **outcome["compare"])
        except RuntimeError as error:
            abort = self._store_lost(path, error)
            events.info("vote.unknown", agreed=False, **_fields(abort, {}), **where)
        else:
            events.info("vote.decided", agreed=False, **_fields(abort, outcome), **where)
        return abort

    def post_abort(self, abort: Abort) -> Abort:
        """Tell the peers, without waiting for them. Returns the first abort for that scope."""
        self.store_group.timed_out_ranks |= set(abort.absent) - {self.store_group.rank}
        if len(self.ranks) == 1:
            return abort
        try:
            while True:  # a peer may have failed nested scopes that this rank never entered
                ballot = self._next()
                first = self._heard(outcome := ballot.propose(abort.as_outcome()))
                is_ours = first.covers(abort.scope)
                event = "vote.vetoed" if is_ours else "vote.skipped"
                where = {"session": "/".join(first.scope), "ballot": ballot.key}
                events.info(event, **_fields(first, outcome), **where)
                if is_ours:
                    return first
        except RuntimeError as error:
            return self._store_lost(abort.scope, error)

    def abort_ahead(self, path: Path) -> Abort | None:
        """What a peer has decided for ``path``, in a round that this rank has yet to reach."""
        try:
            return self._abort_ahead(path) if len(self.ranks) > 1 else self._wider_abort(path)
        except RuntimeError as error:
            return self._store_lost(path, error)

    def await_any(self, peers: set[int], deadline: Deadline) -> bool:
        """Whether one of ``peers`` comes to the next round in time, which stays untaken."""
        ballot = self._ballot(self._taken + 1)
        try:
            return deadline.poll(lambda: bool(ballot.peek() or peers.difference(ballot.missing())))
        except RuntimeError as error:
            events.info("store.silent", error=summarize(error))
            return False

    def _next(self) -> StoreVote:
        self._narrower.clear()
        self._taken += 1
        return self._ballot(self._taken)

    def _ballot(self, number: int) -> StoreVote:
        key = f"{self._key}/{number}"
        return StoreVote(self.store_group, self.ranks, key, is_read_by_all=self._wider is None)

    def _heard(self, outcome: Json) -> Abort:
        abort = Abort(**outcome["abort"])
        self.store_group.timed_out_ranks |= set(abort.absent) - {self.store_group.rank}
        return abort

    def _wider_abort(self, path: Path) -> Abort | None:
        """A peer that fails before it gets to a subgroup's round says so in the wider group."""
        return None if self._wider is None else self._wider._abort_ahead(path)

    def _is_moot(self, path: Path) -> bool:
        """Asked while this rank's vote stands, which a slow store is no reason to walk out on."""
        try:
            return not self.store_group.has_failed and self._wider_abort(path) is not None
        except RuntimeError as error:
            events.info("store.silent", error=summarize(error))
            return False

    def _abort_ahead(self, path: Path) -> Abort | None:
        ahead = (abort for abort in self._aborts_ahead() if abort.covers(path))
        return next(ahead, None) or self._wider_abort(path)

    def _aborts_ahead(self) -> Iterator[Abort]:
        for number in itertools.count(self._taken + 1):
            if (outcome := self._ballot(number).peek()) is None:
                return
            yield Abort(**outcome["abort"])  # nothing else is decided without this rank

    def _impatience(self, path: Path, purpose: str, missing: list[int], waited: Deadline) -> Abort:
        if interrupts.held_since() is not None:
            return Abort(
                path, self.store_group.rank, f"rank {self.store_group.rank} was interrupted"
            )
        late = (
            f"{name_ranks(missing)} did not reach"
            if missing
            else "a rank did not finish its vote on"
        )
        reason = (
            f"{late} {purpose} in {waited.seconds:g} s. See in its log whether it died, hangs or "
            "uses another name; if it is only slow, raise the timeout"
        )
        return Abort(path, _sole(missing), reason, missing)

    def _store_lost(self, path: Path, error: BaseException) -> Abort:
        self.store_group.timed_out_ranks |= set(self.ranks) - {self.store_group.rank}
        reason = (
            f"the group's store does not answer ({summarize(error).splitlines()[0]}). "
            "See why its host, usually rank 0, stopped, and restart all ranks"
        )
        return StoreLost(path, None, reason)

    def _explain(
        self, abort: Abort, key: str, items: list[Item], pair: list[int], ranks: list[int]
    ) -> Abort:
        """Digests only say that manifests differ, so two ranks now send theirs in full."""
        mine = manifest.view(items, tuple(ranks)) if self.store_group.rank in pair else []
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


def _sole(ranks: list[int]) -> int | None:
    """Of several that are missing, some may only be waiting for another."""
    return ranks[0] if len(ranks) == 1 else None


def _fields(abort: Abort, outcome: Json) -> Json:
    return {
        "decider": outcome.get("decider"),
        "culprit": abort.rank,
        "reason": abort.reason,
        "absent": abort.absent,
        "differs": "compare" in outcome,
    }


def _has_expired(votes: dict[int, Json]) -> bool:
    """Only this host's votes are judged, since another's clock may be off."""
    host, now = socket.gethostname(), time.time()
    return any(vote["expires"][0] == host and vote["expires"][1] < now for vote in votes.values())


def _tally(votes: dict[int, Json]) -> Json:
    places = {rank: (tuple(vote["path"]), vote["purpose"]) for rank, vote in votes.items()}
    paths = [path for path, _ in places.values()]
    columns = zip(*paths, strict=False)
    scope = tuple(names[0] for names in itertools.takewhile(lambda n: len(set(n)) == 1, columns))

    def mismatch(pair: tuple[int, int], culprit: int | None, ranks: Ranks, reason: str) -> Json:
        compare = {"pair": pair, "ranks": ranks}
        return {**Abort(scope, culprit, reason).as_outcome(), "compare": compare}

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
        values = {
            r: vote["settings"][name] for r, vote in votes.items() if name in vote["settings"]
        }
        if split := _odd_one_out(values):
            found = " but ".join(f"{values[rank]} on rank {rank}" for rank in split[0])
            reason = f"{name} is {found}. Give it one value on all ranks, and restart them"
            return Abort(scope, split[1], reason).as_outcome()

    payloads = [(rank, vote["payload"]) for rank, vote in votes.items()]
    return {"payloads": [pair for pair in payloads if pair[1] is not None]}


def _odd_one_out(values: dict[int, Any]) -> tuple[tuple[int, int], int | None] | None:
    """A usual and an unusual rank, and the culprit if most ranks are of one mind."""
    counts: collections.Counter[Hashable] = collections.Counter(values.values())
    common, count = counts.most_common(1)[0]
    if count == len(values):
        return None
    usual = next(rank for rank, value in values.items() if value == common)
    odd = next(rank for rank, value in values.items() if value != common)
    return (usual, odd), odd if 2 * count > len(values) else None
