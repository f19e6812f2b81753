"""Makes a scheduler run without any of its graphs, and capture them all again."""

from typing import Any

import attrs

from graphlife.engine.features import first_reason
from graphlife_sglang.rank import SchedulerState, srt
from graphlife_sglang.recapture import reclaiming_the_pool, serve_with
from graphlife_sglang.slots import forget_slots


@attrs.frozen
class SchedulerGraphs:
    """A scheduler's `EngineGraphs`."""

    _state: SchedulerState
    _scheduler: Any

    @property
    def groups(self) -> list[Any]:
        return [self._state.tp_group.cpu_group]

    def is_idle(self) -> bool:
        """Data-parallel ranks agree on it, since one that has no request runs an idle batch."""
        return self._scheduler.last_batch is None

    def obstacle(self) -> str | None:
        option = self._state.option
        obstacles = {
            "a capture may wait for the other pipeline stages": option("pp_size") > 1,
            "multiplexing runs prefill and decode at once": option("enable_pdmux"),
            "adaptive speculation captures only once": option("speculative_adaptive"),
            "the forward hooks would be captured": option("forward_hooks"),
            "SGLang would restore the old graphs from disk": option("cuda_graph_persistence"),
            "piecewise graphs are part of the compiled model": self._is_piecewise(),
        }
        return first_reason(obstacles)

    def serve_eagerly(self) -> None:
        self._state.late_pool = None
        for runner in list(self._state.sessions):
            runner.can_run_graph = _never  # each kind of draft worker keeps its own somewhere else
            self._state.stream = getattr(runner, "stream", self._state.stream)
            if runner.model_runner.decode_cuda_graph_runner is runner:
                serve_with(runner.model_runner, None)
            if runner.model_runner.prefill_cuda_graph_runner is runner:
                runner.model_runner.prefill_cuda_graph_runner = None
        # torch refuses a pool whose graphs are all gone, while any tensor is left in it.
        with reclaiming_the_pool():
            srt("model_executor.runner_utils.pool").set_global_graph_memory_pool(None)

    def stop_compiled_code(self) -> None:
        """SGLang runs compiled code only for its graphs."""

    def capture(self) -> None:
        forget_slots()
        self._scheduler.init_all_cuda_graphs()

    def _is_piecewise(self) -> bool:
        config = srt("model_executor.cuda_graph_config")
        return bool(config.check_cuda_graph_backend(config.Phase.PREFILL, "tc_piecewise"))


def _never(*args: Any, **kwargs: Any) -> bool:
    return False
