"""Runs SGLang's captures as transactions, with a nested session for each graph runner."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

from graphlife import CaptureAborted, current_session
from graphlife.engine.graphs import labeled, last_graph_launcher, outside_sessions
from graphlife.engine.hook_points import Function
from graphlife.engine.serving import current_owner
from graphlife_sglang import by_size, coverage
from graphlife_sglang.rank import SchedulerState, for_scheduler, logger

_SESSION_NAMES = {
    "DecodeCudaGraphRunner": "decode",
    "PrefillCudaGraphRunner": "prefill",
    "EAGLEDraftCudaGraphRunner": "draft",
    "FrozenKVMTPCudaGraphRunner": "draft",
    "EAGLEDraftExtendCudaGraphRunner": "draft-extend",
    "MultiLayerEagleDraftExtendCudaGraphRunner": "draft-extend",
}


@contextlib.contextmanager
def transaction(state: SchedulerState, name: str) -> Iterator[None]:
    with state.boots.transaction(name, state.tp_group.cpu_group, state.tp_group.cpu_group):
        try:
            yield
        except Exception as error:
            # A runner wraps the error in advice of its own, which would blame this rank.
            if type(error) is Exception and isinstance(error.__context__, CaptureAborted):
                raise error.__context__ from error.__context__.__cause__
            raise


@for_scheduler
def boot(state: SchedulerState, original: Function, *args: Any, **kwargs: Any) -> Any:
    logged = state.features.off.copy(), state.features.details.copy()
    with transaction(state, state.recapture.transaction_name):
        result = original(*args, **kwargs)
    if logged != (state.features.off, state.features.details):
        state.features.log(logger)  # the KV cache and the runners are made after the first line
    if not state.recapture.is_running:
        state.log_boot(logger)
        state.serving.start(state.tp_group.cpu_group, state.replica)
    state.updates.remember({runner.model_runner.model for runner in state.sessions})
    return result


@for_scheduler
def capture(state: SchedulerState, original: Function, runner: Any, *args: Any, **kw: Any) -> Any:
    name = next(filter(None, (_SESSION_NAMES.get(kind.__name__) for kind in type(runner).__mro__)))
    if runner.model_runner.is_draft_worker and not name.startswith("draft"):
        name = f"draft-{name}"
    with state.boots.nested_session(name):
        if (session := current_session()) is not None:
            state.sessions[runner] = session
            session.defer(
                "outputs", functools.partial(_clean_up, state, weakref.ref(runner.backend))
            )
            coverage.admit(state, runner)
            if state.by_size.policy:
                return by_size.capture(state, runner, lambda each: original(each, *args, **kw))
        return original(runner, *args, **kw)


def _clean_up(state: SchedulerState, reference: "weakref.ref[Any]") -> None:
    """Free the backend's outputs. It is in a cycle with its runner, so dropping it frees none."""
    if (backend := reference()) is not None:
        backend.cleanup()
        state.outputs.pop(backend, None)


def _labeled(mode: str, shape_key: Any) -> contextlib.AbstractContextManager[None]:
    variants = {**vars(shape_key)}
    size, stream = variants.pop("size"), variants.pop("stream_idx", None)
    return labeled(mode, size, stream is not None and f"stream{stream}", *variants.values())


def capture_one(
    mode: str,
    state: SchedulerState,
    original: Function,
    backend: Any,
    shape_key: Any,
    forward_fn: Function,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Label the graph, and keep its error, which a breakable graph hides behind an assertion."""
    raised: list[BaseException] = []
    if owner := current_owner():
        state.captured[backend] = owner, mode

    def forward() -> Any:
        try:
            output = state.votes.synchronize_after(forward_fn)
            by_size.share_output(state, backend, output)
            return output
        except BaseException as error:
            raised.append(error)
            raise

    try:
        with _labeled(mode, shape_key), coverage.capturing(state, backend, shape_key):
            return original(backend, shape_key, forward, *args, **kwargs)
    except Exception as error:
        if raised and raised[-1] is not error:
            raise raised[-1] from raised[-1].__cause__
        raise
    finally:
        raised.clear()  # else a cycle would keep the frames' tensors past the rollback


@for_scheduler
def barrier(state: SchedulerState, original: Function, group: Any) -> None:
    """Vote instead. Gloo would wait for a failed rank, and pair with its next message."""
    if len(group.ranks) == 1 or not state.votes.barrier("a barrier", group.ranks):
        original(group)


@contextlib.contextmanager
def autotune(original: Function, *args: Any, **kwargs: Any) -> Iterator[Any]:
    """Leave FlashInfer's timing graphs out: only a rank whose cache lacks a kernel makes them."""
    with outside_sessions(), original(*args, **kwargs) as entered:
        yield entered


def autotune_v2(original: Function, **options: Any) -> Any:
    """Wrap only mode "tune". The decode graphs are captured in the one that reads the cache."""
    return autotune(original, **options) if options.get("mode") == "tune" else original(**options)


def dedup(original: Function, registry: Any, captured_graph: Any) -> Any:
    """Attach the graph's hooks, since SGLang launches a shared executable and skips replay()."""
    captured_graph.graphlife_launch = last_graph_launcher()
    return original(registry, captured_graph)


def replay_deduped(original: Function, registry: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
    replay = functools.partial(original, registry, graph, *args, **kwargs)
    launch = getattr(graph.original_graph, "graphlife_launch", None)
    return launch(replay) if launch else replay()
