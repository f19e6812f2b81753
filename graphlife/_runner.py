"""``Runner``: a step with a graph for each batch size, which it checks against that step."""

import bisect
import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any, Generic, NoReturn

import torch
from torch import Tensor

from graphlife._torch_compat import tree_flatten, tree_leaves, tree_unflatten
from graphlife.audit.orphans import OrphanWatch
from graphlife.core import events
from graphlife.core.capture import CaptureBlock
from graphlife.core.consensus.manifest import Ranks
from graphlife.core.errors import GraphlifeError, StaleGraph, UsageError, summarize
from graphlife.core.generators import RandomState
from graphlife.core.graph import GraphRecord
from graphlife.core.scope import Scope, State
from graphlife.core.sizes import Policy, Sizes
from graphlife.monitor.hook import steps_of
from graphlife.monitor.steps import Reason
from graphlife.parity.checked import CheckedGraph
from graphlife.parity.rows import BatchedLeaves
from graphlife.parity.step import Padding, Result, Snapshot, Step
from graphlife.parity.step import State as StepState

_CHECKS_AFTER_A_DROP = 8  # its successor may be made anew for each step, and be equal at first

_INVALIDATED = re.compile(
    r"when (stream is )?capturing|error during capture|capture was invalidated|StreamCapture"
    r"|capturing (blocking )?stream"
)
"""How CUDA and the CPU device word the errors of a capture that a forbidden call has ended."""

_UNUSABLE = {
    State.SUSPENDED: "suspended. Resume it",
    State.BROKEN: "broken by an earlier error. Close its session, or restart all ranks",
}


class _Size:
    """The graph of one size, and what its step returned in the capture."""

    def __init__(self, rows: int, record: GraphRecord, result: object) -> None:
        self.rows = rows
        self.record = record
        self.leaves, self.structure = tree_flatten(result)
        self.orphans = OrphanWatch(record)
        self.checked: CheckedGraph
        self.fewest_rows = rows
        record.on_end.append(self.leaves.clear)  # or they would keep the pool


class Runner(Generic[Result]):
    """Runs a step by the smallest graph that holds the batch. `CaptureSession.runner` makes one."""

    def __init__(
        self,
        scope: Scope,
        label: str,
        step: Callable[..., Result],
        inputs: Sequence[Tensor],
        sizes: Iterable[int] | None,
        state: object,
        pool: object,
        policy: Policy,
        as_current: Callable[[], contextlib.AbstractContextManager[object]],
    ) -> None:
        self._name = f"runner {label!r} of {scope.name!r}"
        self._scope, self._step, self._inputs = scope, step, inputs
        self._state: list[StepState] = tree_leaves(
            [*state] if isinstance(state, Iterator) else state
        )
        self._modes = _current_modes(scope.device.name.type)
        self._check_arguments()
        self._rows = _rows_of(inputs)
        self._is_cut = sizes is not None or len({len(x) if x.ndim else 0 for x in inputs}) == 1
        if sizes is None:
            labels = {self._rows or 1: label}
        else:
            labels = {size: f"{label}/{size}" for size in self._checked_sizes(sizes)}
        scope.require_idle(f"make {self._name}")
        if taken := next(filter(scope.has_label, labels.values()), None):
            raise UsageError(f"{scope.name!r} already has a graph {taken!r}. Use another label.")

        self._labels, self._all_sizes = labels, [*labels]
        self._pool = scope.device.new_pool() if pool is None else pool
        self._graphs: dict[int, _Size] = {}
        self._batched = BatchedLeaves(len(labels))
        self._spare_bytes = 0
        self._mode, self._steps = label, steps_of(scope)
        self._sizes = Sizes(scope, label, labels, policy, as_current) if policy else None
        if self._sizes is None:
            for rows in reversed(labels):  # all first, so a step that is refused leaves no graph
                self._warm_up(rows)
            self._use([self._capture(rows) for rows in reversed(labels)])
        elif not policy.is_lazy:
            with contextlib.ExitStack() as if_refused:
                if_refused.callback(self._sizes.entry.close)
                for rows in reversed(labels):
                    self._attempt(self._sizes, rows)
                if_refused.pop_all()
        self._entry = self._sizes.entry if self._sizes else self._first_graph().record.entry

    @property
    def sizes(self) -> tuple[int, ...]:
        """The sizes that have a graph in use, smallest first."""
        return tuple(sorted(rows for rows, size in self._graphs.items() if size.record.can_replay))

    def check(self) -> None:
        """Have the next replay of each size checked. Call it on every rank."""
        for size in self._graphs.values():
            size.checked.request("a call of check()")

    def __call__(self, n: int | None = None) -> Result:
        """Run the step on the first ``n`` rows of the inputs, by default on all.

        Fill the padded rows first. The result is valid until the next call. If the step is
        collective, every rank must make the same call.

        Raises:
            StaleGraph: The session is suspended or has ended, or the graph's memory has gone.
            ChannelBroken: The ranks are in different graphs.
            CaptureAborted: A lazy runner's capture failed on another rank. The step has not run.
        """
        n = self._checked_rows(n)
        if self._scope.state in _UNUSABLE or not (self._entry and self._entry.is_live):
            why = _UNUSABLE.get(self._scope.state, "rolled back or closed. Make another")
            raise StaleGraph(f"{self._name} cannot run: it is {why}.")
        position = bisect.bisect_left(self._all_sizes, n)
        rows = self._all_sizes[position] if n and position < len(self._all_sizes) else 0
        size = self._graphs.get(rows)
        if size is None or size.checked.is_retired or not (n == rows or self._batched.is_known):
            return self._run_without_graph(n, rows)
        if self._steps:
            self._steps.count_replay(self._mode, n, rows)
        checked = size.checked
        if checked.is_checked:
            if size.orphans.has_new_orphan():
                checked.request("a tensor that the program has dropped", _CHECKS_AFTER_A_DROP)
            if n < size.fewest_rows:
                size.fewest_rows = n
                checked.request("more padding than before")
        if not checked.is_due():
            return self._replay(size, n)
        result = checked.check(self._live_step(size, n))
        if checked.is_retired:
            self.check()  # the other sizes have probably captured the same fault
        return result

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise UsageError(
            f"cannot copy or pickle {self._name}, which works on the memory that it captured. "
            "Share this object, or make another."
        )

    def __repr__(self) -> str:
        return f"<Runner {self._name.removeprefix('runner ')}, sizes {self.sizes}>"

    def _run_without_graph(self, n: int, rows: int) -> Result:
        """A larger graph will not do, since the caller has filled padded rows only up to ``rows``.

        A capture comes before the step, which then rewrites whatever its warm-up has written.
        """
        if self._graphs:
            self._first_graph().checked.count_step()
        sizes, reason = self._sizes, self._why_eager(n, rows)
        if sizes and rows in sizes.missing and sizes.can_capture and sizes.count_use(rows):
            self._attempt(sizes, rows)
        with self._steps.eager(reason) if self._steps else contextlib.nullcontext():
            result = self._run_step(n)
        if self._is_cut and rows and not self._batched.is_known:
            self._batched.observe(n, tree_leaves(result))
        return result

    def _why_eager(self, n: int, rows: int) -> Reason:
        if self._sizes and (missing := self._sizes.missing.get(rows)):
            return Reason.of_missing_size(missing.failures)
        if rows and self._graphs[rows].checked.is_retired:
            return Reason.RETIRED
        return Reason.TOO_LARGE if n and not rows else Reason.NO_GRAPH

    def _first_graph(self) -> _Size:
        return next(iter(self._graphs.values()))

    def _replay(self, size: _Size, n: int) -> Result:
        size.record.graph.replay()
        return self._first_rows(size.leaves, size.structure, n, size.rows)

    def _run_step(self, n: int) -> Result:
        with self._modes():
            return self._step(*self._cut(n))

    def _cut(self, n: int) -> Sequence[Tensor]:
        return [x[:n] for x in self._inputs] if self._is_cut and self._rows else self._inputs

    def _first_rows(self, leaves: list[Any], structure: Any, n: int, rows: int) -> Result:
        leaves = self._batched.first_rows(leaves, n) if n < rows else leaves
        result: Result = leaves[0] if structure.is_leaf() else tree_unflatten(leaves, structure)
        return result

    def _live_step(self, size: _Size, n: int) -> Step[Result]:
        inputs = self._cut(size.rows)

        def eager() -> Result:
            return self._first_rows(*tree_flatten(self._run_step(size.rows)), n, size.rows)

        unpadded = functools.partial(self._run_step, n)
        return Step(
            replay=functools.partial(self._replay, size, n),
            eager=eager,
            real_rows=_tensors_in,
            state=[*inputs, *self._state],
            padding=Padding(unpadded, n, size.rows) if n < size.rows else None,
            spare_bytes=self._spare_bytes,
        )

    def _attempt(self, sizes: Sizes[int], rows: int) -> None:
        captured: list[_Size] = []

        def job(undo: contextlib.ExitStack) -> None:
            self._warm_up(rows)
            # If that has failed on one rank, the others then add nothing to their shared pools.
            self._scope.agree("the end of the warm-up")
            captured.append(self._capture(rows))

        sizes.capture(rows, job, functools.partial(self._use, captured))

    def _use(self, captured: list[_Size]) -> None:
        ranks = _collective_ranks(self._scope, [size.record for size in captured])
        for size in captured:
            size.checked = CheckedGraph(self._scope, size.record.label, [size.record], ranks)
            self._graphs[size.rows] = size
            self._spare_bytes += 2 * size.record.backend.nbytes
            self._batched.observe(size.rows, size.leaves)

    def _capture(self, rows: int) -> _Size:
        try:
            return self._capture_once(rows)
        except RuntimeError as error:
            if isinstance(error, GraphlifeError) or not _is_invalidation(error):
                raise
            self._scope.raise_if_failed()
            fields = {"session": self._scope.name, "graph": self._labels[rows]}
            events.info("capture.retried", error=summarize(error), **fields)
        return self._capture_once(rows)

    def _capture_once(self, rows: int) -> _Size:
        with CaptureBlock(self._scope, self._labels[rows], self._pool):
            result = self._run_step(rows)
        return _Size(rows, self._scope.graphs[self._labels[rows]], result)

    def _warm_up(self, rows: int) -> None:
        """Run the step and undo that. A default generator that it draws from joins the state."""
        before = Snapshot([*self._cut(rows), *self._state])
        known = set(map(id, self._state))
        others = [each for each in self._scope.device.generators() if id(each) not in known]
        random_state = RandomState(others, has_peers=False)
        try:
            result = self._run_step(rows)
        finally:
            before.restore()
            self._state += random_state.take_back_own_draws()
        if not _tensors_in(result):
            raise UsageError(
                f"the step of {self._name} returns {type(result).__name__}, which holds no tensor. "
                "Return a tensor, or a tuple, list or dict of them."
            )

    def _check_arguments(self) -> None:
        if not callable(self._step):
            raise UsageError(f"the step of {self._name} is {self._step!r}. Pass a callable.")
        for what, values, kinds, remedy in (
            ("an input", self._inputs, Tensor, "Pass tensors, and bind the rest into the step"),
            ("some state", self._state, StepState, "Pass tensors and torch.Generators"),
        ):
            for value in values:
                if not isinstance(value, kinds):
                    raise UsageError(f"{what} of {self._name} is {type(value).__name__}. {remedy}.")

    def _checked_sizes(self, sizes: Iterable[int]) -> list[int]:
        listed = [*sizes] if isinstance(sizes, Iterable) else []
        if not listed or not all(_is_whole(size) and 0 < size <= self._rows for size in listed):
            raise UsageError(
                f"the sizes of {self._name} are {listed or sizes!r}, and its inputs have "
                f"{self._rows} rows. Pass one or more whole numbers from 1 to those rows."
            )
        return sorted(set(map(int, listed)))

    def _checked_rows(self, n: int | None) -> int:
        if n is None:
            return self._rows or 1
        if not self._is_cut or not self._rows:
            raise UsageError(f"the inputs of {self._name} have no rows in common. Pass no n.")
        if not _is_whole(n) or not 0 <= n <= self._rows:
            raise UsageError(
                f"{self._name} was asked for {n!r} rows, and its inputs have {self._rows}. "
                "Pass a whole number up to that, or give the runner larger inputs."
            )
        return int(n)


def _is_whole(number: object) -> bool:
    return type(number) is int or (isinstance(number, Integral) and not isinstance(number, bool))


def _rows_of(inputs: Sequence[Tensor]) -> int:
    return min((len(x) if x.ndim else 0 for x in inputs), default=0)


def _tensors_in(result: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]


def _collective_ranks(scope: Scope, records: list[GraphRecord]) -> Ranks | None:
    """Return the ranks that must all run each step, or None if the step is not collective."""
    groups = {ranks for record in records for ranks in record.groups if len(ranks) > 1}
    if len(groups) == 1:
        return groups.pop()
    has_nccl = any(record.backend.nccl_arguments() for record in records)
    return scope.ranks if groups or has_nccl else None


def _current_modes(device_type: str) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Return what brings back the current autograd and autocast modes, which a graph freezes.

    Autocast's cache stays off: with it, only the first graph would hold a weight's cast.
    """
    has_grad, is_inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    autocast = torch.get_autocast_dtype(device_type), torch.is_autocast_enabled(device_type)

    @contextlib.contextmanager
    def modes() -> Iterator[None]:
        with (
            torch.inference_mode(is_inference),
            torch.set_grad_enabled(has_grad),
            torch.autocast(device_type, *autocast, cache_enabled=False),
        ):
            yield

    return modes


def _is_invalidation(error: BaseException | None) -> bool:
    return error is not None and (
        bool(_INVALIDATED.search(str(error))) or _is_invalidation(error.__context__)
    )
