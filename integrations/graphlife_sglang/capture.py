"""Runs SGLang's captures as transactions, with an owner for each graph runner."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

from graphlife import CaptureAborted, current_session
from graphlife.adapters import Hook
from graphlife_sglang.rank import Rank, once_started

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
        return original(*args, **kwargs)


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


@once_started
def _capture_one(
    here: Rank, original: Hook, backend: Any, shape_key: Any, forward_fn: Hook, *a: Any, **k: Any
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
        return original(backend, shape_key, forward, *a, **k)
    except Exception as error:
        if raised and raised[-1] is not error:
            raise raised[-1] from raised[-1].__cause__
        raise
    finally:
        raised.clear()  # else a cycle would keep the frames' tensors past the rollback


@once_started
def _barrier(here: Rank, original: Hook, group: Any) -> None:
    """Gloo's would wait for a rank that has failed, and then pair with its next message."""
    if not here.engine.meet("a barrier", group.ranks):
        original(group)


@once_started
def _custom_capture(here: Rank, original: Hook, custom: Any) -> Any:
    return here.engine.guarding(original, custom)


HOOKS = {
    "boot": _boot,
    "decode": _capture,
    "prefill": _capture,
    "full": _capture_one,
    "breakable": _capture_one,
    "piecewise": _capture_one,
    "barrier": _barrier,
    "custom": _custom_capture,
    "custom_v2": _custom_capture,
}
