"""Decides when a graph is checked, and has all ranks check it and retire it together."""

import itertools
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from graphlife.core import events
from graphlife.core.consensus.manifest import Ranks
from graphlife.core.deadline import Deadline
from graphlife.core.errors import DeadlineExceeded, StaleGraph, summarize
from graphlife.core.graph import GraphRecord
from graphlife.core.scope import Scope
from graphlife.core.settings import Mode
from graphlife.parity import explanation
from graphlife.parity.peers import Absent, Peers
from graphlife.parity.step import Result, Step
from graphlife.parity.tolerance import Tolerance
from graphlife.parity.trial import Kind, Poll, Trial, Verdict

GROWTH = 8
"""Each interval between a graph's checks is this many times the one before."""
LONGEST_INTERVAL = 32_768
COURTESY = 5.0
"""Seconds to wait for ranks that may have no reason to come."""

_TRIES = 2  # to meet the others for a check that this rank has asked for

_SKIPS = {
    Kind.NO_MEMORY: "there is too little free memory to run its step eagerly",
    Kind.UNREPEATABLE: "its step gives another result each time. If the step changes a tensor "
    "or draws from a generator of its own, name that as state",
}


class _Meeting(NamedTuple):
    """The ranks that have agreed on a check, and the store key under which they go on."""

    peers: Peers
    key: str
    is_padded: bool


class CheckedGraph:
    """One graph, or the pieces of one. Call `is_due` before each step, and `check` if it is.

    Args:
        ranks: Those that its collectives join, which all run each of its steps. If it has none
            that graphlife knows of, the session's ranks check together for as long as they meet.

    Attributes:
        is_retired: It has differed from its eager step. The caller must run that instead.
        is_checked: False where checks are off, or have proved useless.
    """

    def __init__(
        self, scope: Scope, label: str, records: Sequence[GraphRecord], ranks: Ranks | None
    ) -> None:
        self.label = label
        self.is_retired = False
        self.is_checked = scope.check is not Mode.OFF
        self._name = f"graph {label!r} of {scope.name!r}"
        self._scope = scope
        self._records = records
        self._is_collective = ranks is not None
        self._peers = Peers.of(scope, ranks or scope.ranks)
        # NCCL may pick another algorithm for a graph. The sum of two ranks has only one order.
        has_nccl = (record.backend.nccl_arguments() for record in records)
        self._tolerance = Tolerance(may_reorder=len(self._peers.ranks) > 2 and any(has_nccl))
        self._replays = 0
        self._next, self._interval = 1, 1
        self._wakeups = scope.wakeups
        self._reason = ""
        self._requested = self._tries = 0
        self._skips: set[Kind] = set()

    def request(self, reason: str, replays: int = 1) -> None:
        """Have the next replays checked. Other ranks may or may not have the same reason."""
        self._reason, self._tries = reason, _TRIES
        self._requested = max(self._requested, replays)

    def count_step(self) -> None:
        """Count a step that runs eagerly instead."""
        if self._is_collective:
            self._peers.steps += 1
            if self._peers.failure is not None:
                self._peers.fail(*self._peers.failure)

    def is_due(self) -> bool:
        """Count a step, and return whether it is checked. This is all that a healthy one runs."""
        self.count_step()
        self._replays += 1
        if self._wakeups != self._scope.wakeups:
            self._wakeups = self._scope.wakeups
            self.request("a wake-up")
        is_wanted = self._replays >= self._next or self._requested > 0
        return is_wanted and self.is_checked and not self.is_retired

    def check(self, step: Step[Result]) -> Result:
        """Run the step as if once, and return its right result.

        Raises:
            StaleGraph: The graph differs, and checks are strict. The step has not happened.
            ChannelBroken: The ranks are in different graphs, or one did not come.
        """
        began = time.monotonic()
        self._run_replay_checks()  # the snapshot must not read memory that is paused
        trial = Trial(step, self._scope.device.name, self._tolerance, self._wait)
        scheduled = "the first replay" if self._replays == 1 else "the schedule"
        reason = self._reason if self._requested else scheduled
        if (meeting := self._meet(trial, step)) is None:
            return trial.replay_once()
        poll = self._poll_of(meeting.peers, meeting.key)
        try:
            verdict, is_by_padding = trial.against_eager(poll), False
            if verdict is None and step.padding is not None and meeting.is_padded:
                verdict, is_by_padding = trial.against_padding(step.padding, poll), True
            if verdict is None:
                seconds, noise = time.monotonic() - began, self._tolerance.noise
                self._log("graph.checked", reason=reason, noise=noise, seconds=seconds)
            elif verdict.kind in _SKIPS:
                self._skip(verdict.kind)
            else:
                self._retire(verdict, None if is_by_padding else self._explain(step, meeting, poll))
        finally:
            trial.restore()
        return (step.padding or step).eager() if self.is_retired else step.replay()

    def _meet(self, trial: Trial[Result], step: Step[Result]) -> _Meeting | None:
        """Agree with the peers on the graph, or return None if the check cannot happen now."""
        scope, peers = self._scope, self._peers
        is_scheduled = self._replays >= self._next
        if is_scheduled:
            self._interval = min(GROWTH * self._interval, LONGEST_INTERVAL)
            self._next = self._replays + self._interval
        is_required = is_scheduled and self._is_collective
        count = f"step {peers.steps}" if self._is_collective else f"replay {self._replays}"
        place = f"{self._name} at {count}"
        key = peers.key_for(None if is_required else place)
        seconds = scope.timeout if is_required else min(COURTESY, scope.timeout / 4)

        def replay() -> None:
            """A peer that has come to no check may be waiting in this step's collectives."""
            trial.replay_once()
            self._run_replay_checks()

        mine = place, trial.has_memory, step.padding is not None
        try:
            answers = peers.exchange(key, mine, seconds, replay, is_required)
        except Absent as absent:
            if is_required:
                peers.fail_absent(absent, f"the check of {place}", seconds)
            self._log("check.missed", absent=absent.ranks)
            if self._is_collective:
                self._tries -= 1
                self._requested = self._requested if self._tries else 0
                return None
            peers = self._peers = Peers.of(scope, (peers.rank,))
            answers = {peers.rank: mine}
        peers.require_one_place({rank: answer[0] for rank, answer in answers.items()})
        self._requested = max(0, self._requested - 1)
        if not all(has_memory for _, has_memory, _ in answers.values()):
            self._skip(Kind.NO_MEMORY)
            return None
        return _Meeting(peers, key, all(is_padded for *_, is_padded in answers.values()))

    def _poll_of(self, peers: Peers, key: str) -> Poll:
        keys, seconds = (f"{key}/{number}" for number in itertools.count()), self._scope.timeout
        what = f"the check of {self._name}"

        def share(mine: Verdict | None) -> Verdict | None:
            try:
                answers = peers.exchange(next(keys), mine, seconds)
            except Absent as absent:
                peers.fail_absent(absent, f"the end of {what}", seconds)
            found = [(Kind(each[0]), -rank, each[1]) for rank, each in answers.items() if each]
            if not found:
                return None
            kind, rank, text = max(found)
            return Verdict(kind, f"on rank {-rank}, {text}")

        def poll(job: Callable[[], Verdict | None]) -> Verdict | None:
            try:
                mine = job()
            except torch.OutOfMemoryError:
                mine = Verdict(Kind.NO_MEMORY, "the device is out of memory")
            except Exception as error:
                peers.interrupt(next(keys), Verdict(Kind.FAILED, summarize(error)))
                raise
            if (verdict := share(mine)) is not None and verdict.kind is Kind.FAILED:
                peers.fail(f"{what} failed {verdict.text}. Restart all ranks")
            return verdict

        return poll

    def _explain(self, step: Step[Result], meeting: _Meeting, poll: Poll) -> str:
        def own() -> Verdict | None:
            ranks, key = meeting.peers.ranks, f"{meeting.key}/capture"
            text = explanation.explain(self._scope, self._records, step, ranks, key)
            return Verdict(Kind.DIFFERS, text) if text else None

        return verdict.text if (verdict := poll(own)) else explanation.NO_DIFFERENCE

    def _retire(self, verdict: Verdict, cause: str | None) -> None:
        """``cause`` is None if the padding is."""
        what, remedy = "differs from its eager step", explanation.REMEDY
        if cause is None:
            what, remedy = "depends on its padded rows", "Keep padded rows out of the real ones"
            cause = "the step gives another result with no padding"
        is_strict = self._scope.check is Mode.STRICT
        difference = f"{what} at replay {self._replays}: {verdict.text}. Why: {cause}"
        outcome = "it is refused" if is_strict else "its steps run eagerly"
        message = f"{self._name} {difference}. From now on {outcome}. {remedy}."
        log = events.error if is_strict else events.warning
        log("graph.diverged", message, explanation=cause, **self._fields())
        for record in self._records:
            record.refuse_replays(f"it {what}")
        if is_strict:
            self.is_checked = False
            raise StaleGraph(message)
        self.is_retired = True

    def _skip(self, kind: Kind) -> None:
        self.is_checked = kind is not Kind.UNREPEATABLE
        if kind not in self._skips:
            self._skips.add(kind)
            message = f"{self._name} is not checked, since {_SKIPS[kind]}."
            events.warning("check.skipped", message, **self._fields())

    def _wait(self) -> None:
        if not Deadline(self._scope.timeout).poll(self._scope.device.is_stream_idle):
            raise DeadlineExceeded(
                f"the step of {self._name} is still running after {self._scope.timeout:g} s. "
                "Look for a collective that a peer never joined, and restart all ranks."
            )
        self._run_replay_checks()

    def _run_replay_checks(self) -> None:
        for record in self._records:
            record.checks.run()

    def _log(self, event: str, **fields: object) -> None:
        events.info(event, **fields, **self._fields())

    def _fields(self) -> dict[str, object]:
        return {"session": self._scope.name, "graph": self.label, "replay": self._replays}
