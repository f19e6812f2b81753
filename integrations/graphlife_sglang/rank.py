"""Keeps the state of this process's scheduler, and hands it to the wrappers."""

import ctypes
import functools
import importlib
import logging
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch

from graphlife import CaptureSession
from graphlife.engine.communicators import EngineCommunicators
from graphlife.engine.features import FeatureSet
from graphlife.engine.hook_points import Function, Wrapper
from graphlife.engine.rank import RankState
from graphlife.engine.settings import EngineSettings

logger = logging.getLogger("sglang.graphlife")


class SchedulerState(RankState):
    def __init__(
        self,
        settings: EngineSettings,
        features: FeatureSet,
        model_runner: Any,
        is_pausable: bool,
        option: Callable[[str], Any],
    ) -> None:
        is_gpu = model_runner.device == "cuda"
        device = torch.device(f"cuda:{torch.cuda.current_device()}" if is_gpu else "cpu")
        super().__init__(settings, features, device, EngineCommunicators(_groups, _abort))
        # Only this group votes, since pipeline stages get a request one after the other.
        self.tp_group = parallel_state().get_tp_group()
        self.dtype: torch.dtype = model_runner.dtype
        self.has_pausable_pool = is_pausable
        self.option = option
        self.replica = 0  # its data-parallel rank
        self.captured = WeakKeyDictionary[Any, tuple[str, str]]()  # owner and mode, by backend
        self.sessions: WeakKeyDictionary[Any, CaptureSession] = WeakKeyDictionary()  # by runner
        # By backend, for the runners whose graphs are checked against eager.
        self.tolerances: WeakKeyDictionary[Any, float] = WeakKeyDictionary()
        self.has_retired_a_graph = False
        self.stream: Any = None  # that of the graphs which a recapture last replaced
        # For graphs that are captured by size: a pool, and each breakable backend's one output.
        self.late_pool: Any = None
        self.outputs: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
        self.by_size_rows = 0  # of such an output, while one of its sizes is being captured


current: SchedulerState | None = None


def for_scheduler(wrapper: Wrapper) -> Wrapper:
    """Pass the state. Compiled code keeps SGLang's operators, which reach a wrapper as they run."""

    def with_state(original: Function, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or current is None:
            return original(*args, **kwargs)
        return wrapper(current, original, *args, **kwargs)

    return with_state


@functools.cache
def srt(module: str) -> Any:
    return importlib.import_module(f"sglang.srt.{module}")


def parallel_state() -> Any:
    return srt("distributed.parallel_state")


def _groups() -> Iterator[tuple[str, Any]]:
    for name, reference in list(parallel_state()._groups.items()):
        yield name, reference()


def _abort(communicator: Any) -> None:
    """Call ``ncclCommAbort`` in the library that SGLang has loaded, whose binding lacks it."""
    torch.cuda.set_device(communicator.device)  # else this thread would make a context on GPU 0
    nccl = communicator.nccl
    abort = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(("ncclCommAbort", nccl.lib))
    nccl.NCCL_CHECK(abort(communicator.comm))
