"""Runs one live step in several ways, from the same state, and says whether its graph is right."""

import enum
import itertools
from collections.abc import Callable
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from graphlife.parity.step import Padding, Result, Snapshot, Step, copies_of
from graphlife.parity.tolerance import Tolerance, are_identical

_NOISE_ROUNDS = 2
_COPIES = 4  # of the state, besides the snapshot, that a trial holds at once


class Kind(enum.IntEnum):
    """What a rank can find. Of all ranks' findings, the highest counts."""

    DIFFERS = enum.auto()
    UNREPEATABLE = enum.auto()
    FROZEN = enum.auto()
    NO_MEMORY = enum.auto()
    FAILED = enum.auto()


class Verdict(NamedTuple):
    kind: Kind
    text: str = ""


Poll = Callable[[Callable[[], Verdict | None]], Verdict | None]
"""Runs a job on every rank, and returns the same verdict on all."""


class _Outcome(NamedTuple):
    """Copies of what one run has left."""

    results: list[Tensor]
    state: list[Tensor]

    @property
    def tensors(self) -> list[Tensor]:
        return self.results + self.state

    def name(self, position: int) -> str:
        if position >= len(self.results):
            return f"tensor {position - len(self.results)} of its inputs and state"
        return "its result" if len(self.results) == 1 else f"tensor {position} of its result"


class Trial(Generic[Result]):
    """The replay comes first: after an eager run, it could read what that run has computed.

    Args:
        wait: Waits for the step's work, with a deadline.
    """

    def __init__(
        self,
        step: Step[Result],
        device: torch.device,
        tolerance: Tolerance,
        wait: Callable[[], None],
    ) -> None:
        self._step, self._tolerance, self._wait = step, tolerance, wait
        self._replayed: list[Result] = []
        self._first: _Outcome
        self._eager: _Outcome
        try:
            self._before = Snapshot(step.state)
            copies = _COPIES * sum(each.nbytes for each in self._before.tensors)
            torch.empty(step.spare_bytes + copies, dtype=torch.uint8, device=device)
        except torch.OutOfMemoryError:
            self._before, self.has_memory = Snapshot(()), False
        else:
            self.has_memory = True

    def replay_once(self) -> Result:
        """Launch the graph, unless that has been done. It does not wait."""
        if not self._replayed:
            self._replayed.append(self._step.replay())
        return self._replayed[0]

    def restore(self) -> None:
        self._before.restore()

    def against_eager(self, poll: Poll) -> Verdict | None:
        """A healthy graph usually gives the same bits. Only if not is the noise measured."""
        verdict = poll(self._compare_once)
        for _ in range(_NOISE_ROUNDS):
            if verdict is not None and verdict.kind is Kind.DIFFERS:
                verdict = poll(self._compare_with_noise)
        return verdict

    def against_padding(self, padding: Padding[Result], poll: Poll) -> Verdict | None:
        """Compare with a step on the real rows alone. Another size may draw other numbers."""
        is_random = any(isinstance(each, torch.Generator) for each in self._step.state)

        def real_rows(outcome: _Outcome) -> list[Tensor]:
            """Other state is left out, since padded rows may rightly write to a spare slot."""
            size = (padding.size,)
            state = (
                x[: padding.real] if x.shape[:1] == size else x[None][:0] for x in outcome.state
            )
            return [*outcome.results, *state]

        def compare() -> Verdict | None:
            found, expected = real_rows(self._first), real_rows(self._run(padding.eager))
            return self._verdict(self._tolerance.excess_across_sizes(found, expected, is_random))

        return poll(compare)

    def _compare_once(self) -> Verdict | None:
        self._first = self._outcome_of(self.replay_once())
        self._eager = self._run(self._step.eager)
        is_same = are_identical(self._first.tensors, self._eager.tensors)
        return None if is_same else Verdict(Kind.DIFFERS)

    def _compare_with_noise(self) -> Verdict | None:
        tolerance, reference = self._tolerance, self._eager.tensors
        eager = [reference, *(self._run(self._step.eager).tensors for _ in range(2))]
        tolerance.learn(*eager)
        always_differs = not any(itertools.starmap(are_identical, itertools.combinations(eager, 2)))
        del eager
        replayed = self._run(self._step.replay).tensors
        # Every rank makes all these replays, since they may hold collectives.
        repeats = [are_identical(replayed, self._run(self._step.replay).tensors) for _ in range(3)]
        if not all(repeats):
            if tolerance.is_unbounded(reference):
                return Verdict(Kind.UNREPEATABLE)
        elif always_differs or tolerance.is_unbounded(reference):
            text = "each eager run gives another result and each replay the same"
            return Verdict(Kind.FROZEN, f"{text}, so the graph has frozen a value from the host")
        return self._verdict(tolerance.excess(self._first.tensors, reference))

    def _verdict(self, excess: tuple[int, str] | None) -> Verdict | None:
        return excess and Verdict(Kind.DIFFERS, f"{self._first.name(excess[0])} {excess[1]}")

    def _run(self, way: Callable[[], Result]) -> _Outcome:
        self.restore()
        return self._outcome_of(way())

    def _outcome_of(self, result: Result) -> _Outcome:
        self._wait()
        return _Outcome(copies_of(self._step.real_rows(result)), copies_of(self._before.tensors))
