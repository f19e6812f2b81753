"""Runs SGLang's captures as transactions, with an owner for each graph runner."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

from graphlife import CaptureAborted, current_session
from graphlife.engine import Hook, label, naming
from graphlife_sglang.rank import Rank, logger, once_started

_MODES = ("full", "breakable", "piecewise")
_OWNERS = {
    "DecodeCudaGraphRunner": "decode",
    "PrefillCudaGraphRunner": "prefill",
    "EAGLEDraftCudaGraphRunner": "draft",
    "FrozenKVMTPCudaGraphRunner": "draft",
    "EAGLEDraftExtendCudaGraphRunner": "draft-extend",
    "MultiLayerEagleDraftExtendCudaGraphRunner": "draft-extend",
}


@contextlib.contextmanager
def transaction(here: Rank, name: str) -> Iterator[None]:
    with here.engine.transaction(name, here.stage.cpu_group, here.stage.cpu_group):
        try:
            yield
        except Exception as error:
            # A runner wraps the error in advice of its own, which would blame this rank.
            if type(error) is Exception and isinstance(error.__context__, CaptureAborted):
                raise error.__context__ from error.__context__.__cause__
            raise


@once_started
def _boot(here: Rank, original: Hook, *args: Any, **kwargs: Any) -> Any:
    with transaction(here, "boot"):
        result = original(*args, **kwargs)
    here.dispatch.announce_use(logger)
    return result


@once_started
def _capture(here: Rank, original: Hook, runner: Any, *args: Any, **kwargs: Any) -> Any:
    name = next(filter(None, (_OWNERS.get(kind.__name__) for kind in type(runner).__mro__)))
    if runner.model_runner.is_draft_worker and not name.startswith("draft"):
        name = f"draft-{name}"
    with here.engine.owner(name):
        if (session := current_session()) is not None:
            here.owners[runner] = session
            session.defer("outputs", functools.partial(_clean_up, weakref.ref(runner.backend)))
        return original(runner, *args, **kwargs)


def _clean_up(reference: "weakref.ref[Any]") -> None:
    """A runner and its backend refer to each other, so dropping them frees nothing."""
    if (backend := reference()) is not None:
        backend.cleanup()


def _label(mode: str, shape_key: Any) -> str:
    variants = {**vars(shape_key)}
    size, stream = variants.pop("size"), variants.pop("stream_idx", None)
    return label(mode, size, stream is not None and f"stream{stream}", *variants.values())


def _capture_one(
    mode: str,
    here: Rank,
    original: Hook,
    backend: Any,
    shape_key: Any,
    forward_fn: Hook,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Between its segments, a breakable graph hides an error behind an assertion of its own."""
    raised: list[BaseException] = []

    def forward() -> Any:
        try:
            return here.engine.settled(forward_fn)
        except BaseException as error:
            raised.append(error)
            raise

    try:
        with naming(_label(mode, shape_key)):
            return original(backend, shape_key, forward, *args, **kwargs)
    except Exception as error:
        if raised and raised[-1] is not error:
            raise raised[-1] from raised[-1].__cause__
        raise
    finally:
        raised.clear()  # else a cycle would keep the frames' tensors past the rollback


@once_started
def _barrier(here: Rank, original: Hook, group: Any) -> None:
    """Gloo's would wait for a rank that has failed, and then pair with its next message."""
    if len(group.ranks) == 1 or not here.engine.meet("a barrier", group.ranks):
        original(group)


@once_started
def _custom_capture(here: Rank, original: Hook, custom: Any) -> Any:
    return here.engine.guarding(original, custom)


@once_started
@contextlib.contextmanager
def _autotune(here: Rank, original: Hook, *args: Any, **kwargs: Any) -> Iterator[Any]:
    """FlashInfer times kernels in throw-away graphs, and only on a rank whose cache lacks them."""
    with here.engine.outside_sessions(), original(*args, **kwargs) as entered:
        yield entered


def _autotune_v2(original: Hook, **options: Any) -> Any:
    """In its other mode, which only reads the cache, the decode graphs are captured."""
    return _autotune(original, **options) if options.get("mode") == "tune" else original(**options)


@once_started
def _dedup(here: Rank, original: Hook, registry: Any, captured_graph: Any) -> Any:
    """SGLang will launch this graph through a shared executable, and never call its replay()."""
    captured_graph.graphlife_check = here.engine.replay_check()
    return original(registry, captured_graph)


def _replay_deduped(original: Hook, registry: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
    if (check := getattr(graph.original_graph, "graphlife_check", None)) is not None:
        check()
    return original(registry, graph, *args, **kwargs)


HOOKS: dict[str, Hook] = {
    "boot": _boot,
    "decode": _capture,
    "prefill": _capture,
    **{mode: once_started(functools.partial(_capture_one, mode)) for mode in _MODES},
    "autotune": _autotune,
    "autotune_v2": _autotune_v2,
    "dedup": _dedup,
    "replay_deduped": _replay_deduped,
    "barrier": _barrier,
    "custom": _custom_capture,
    "custom_v2": _custom_capture,
}
