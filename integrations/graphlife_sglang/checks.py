"""Checks a graph runner's steps against SGLang's eager runner, which replaces a retired graph."""

import bisect
from typing import Any

from graphlife.engine.checks import EngineGraph, Step
from graphlife.engine.hook_points import Function, OnEveryStep
from graphlife.engine.serving import Reason
from graphlife_sglang import rank
from graphlife_sglang.coverage import key_of
from graphlife_sglang.logits import Logits
from graphlife_sglang.rank import SchedulerState
from graphlife_sglang.serving import sizes_for

_READ_DONE_EVENTS = ("shared_read_done_event", "war_fastpath_read_done_event")
"""Releases have one of these. It tells the overlap scheduler when it may change a step's inputs."""

_LOGITS_COPIES = 10
_ACTIVATIONS = 32
"""A check needs room for this many times a step's logits, and its hidden states, in fp32."""


@OnEveryStep
def refuse_retired(original: Function) -> Function:
    """Refuse a retired graph's batch. SGLang then runs it as one that is too large for a graph."""

    def can_run_graph(runner: Any, forward_batch: Any) -> Any:
        can_run = original(runner, forward_batch)
        if can_run and (state := rank.current) and state.has_retired_a_graph:
            graph = _graph_for(state, runner, forward_batch)
            if graph and graph.is_retired:
                graph.count_step()
                state.serving.reason = Reason.RETIRED
                return False
        return can_run

    return can_run_graph


@OnEveryStep
def check_if_due(original: Function) -> Function:
    def execute(runner: Any, forward_batch: Any, *args: Any, **kwargs: Any) -> Any:
        if (state := rank.current) and (graph := _graph_for(state, runner, forward_batch)):
            if not _can_run_twice(forward_batch):
                graph.count_step()
            elif graph.is_due():
                live = _LiveStep(runner.model_runner, forward_batch)
                step = Step(
                    replay=lambda: original(runner, live.fresh_batch(), *args, **kwargs),
                    eager=live.run_eagerly,
                    real_rows=Logits(live.rows, state.tolerances[runner.backend]),
                    spare_bytes=live.spare_bytes,
                    can_capture=False,  # an eager step builds its metadata on the host
                )
                was_counting, state.serving.is_counting = state.serving.is_counting, False
                try:
                    return graph.check(step)
                finally:
                    state.serving.is_counting = was_counting
                    state.has_retired_a_graph |= graph.is_retired
        return original(runner, forward_batch, *args, **kwargs)

    return execute


def _graph_for(state: SchedulerState, runner: Any, batch: Any) -> EngineGraph | None:
    if runner.backend not in state.tolerances:
        return None
    sizes, size = sizes_for(runner, batch)
    return state.checks.find(key_of(runner.backend, sizes[bisect.bisect_left(sizes, size)]))


def _can_run_twice(batch: Any) -> bool:
    """A prefill uses up its images, and its logprobs would need logits for every token."""
    if batch.global_num_tokens_cpu is not None:  # it is padded for other ranks, or idle
        return False
    if batch.forward_mode.is_decode() or batch.forward_mode.is_target_verify():
        return True
    return not (batch.return_logprob or batch.is_prefill_only or batch.contains_mm_inputs())


class _LiveStep:
    """Runs one batch several times. Each refills the buffers that graphs and eager steps share."""

    def __init__(self, model_runner: Any, batch: Any) -> None:
        self._model_runner, self._batch = model_runner, batch
        self._fields = [(each, vars(each).copy()) for each in (batch, batch.spec_info) if each]
        self._has_run = False
        config, tokens = model_runner.model_config, len(batch.input_ids)
        self.rows: int = tokens if batch.forward_mode.is_target_verify() else batch.batch_size
        logits, hidden = self.rows * config.vocab_size, tokens * config.hidden_size
        self.spare_bytes: int = 4 * (_LOGITS_COPIES * logits + _ACTIVATIONS * hidden)

    def fresh_batch(self) -> Any:
        """Return the batch as it came. Metadata that was planned ahead serves only one run."""
        if self._has_run:
            for holder, fields in self._fields:
                vars(holder).clear()
                vars(holder).update(fields)
            self._batch.forward_metadata_ready = False
        self._has_run = True
        return self._batch

    def run_eagerly(self) -> Any:
        model_runner, batch = self._model_runner, self.fresh_batch()
        for name in _READ_DONE_EVENTS:  # a replay's event would not cover this run's reads
            if hasattr(model_runner, name):
                setattr(model_runner, name, None)
        timer, model_runner.device_timer = model_runner.device_timer, None  # its spans cannot nest
        try:
            model_runner._prepare_eager_forward_batch(batch)
            return model_runner.eager_runner.execute(batch)
        finally:
            model_runner.device_timer = timer
