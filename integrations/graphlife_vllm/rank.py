"""Keeps the state of each worker in this process, and hands it to the wrappers."""

import contextlib
import importlib
import logging
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from graphlife.engine.by_size import Owner
from graphlife.engine.communicators import EngineCommunicators
from graphlife.engine.features import FeatureSet
from graphlife.engine.hook_points import Function, Wrapper
from graphlife.engine.rank import RankState
from graphlife.engine.settings import EngineSettings
from graphlife_vllm.batch import Batch

FLASHINFER = "vllm.distributed.device_communicators.flashinfer_all_reduce"

logger = logging.getLogger("vllm.graphlife")  # which vLLM's handlers print


class WorkerState(RankState):
    def __init__(self, settings: EngineSettings, worker: Any, features: FeatureSet) -> None:
        communicators = EngineCommunicators(_holders, lambda nccl: nccl.destroy(), _flashinfer)
        super().__init__(settings, features, worker.device, communicators)
        self.worker: Function = weakref.ref(worker, self._drop_batch)  # or its weights would stay
        self.profile: contextlib.ExitStack | None = None  # ends a running profile's transaction
        self.managers: weakref.WeakSet[Any] = weakref.WeakSet()  # the V2 runner's graph managers
        self.wrappers: weakref.WeakSet[Any] = weakref.WeakSet()  # the other owners of its graphs
        self.streams: dict[str, Any] = {}  # the capture stream of each session
        self.compiled: weakref.WeakSet[Any] = weakref.WeakSet()  # what vLLM's compiler returned
        self.has_stopped_compiled_code = False
        self.checked_owners: set[str] = set()  # the sessions whose graphs are checked against eager
        self.batch = Batch(is_live=False)  # the one that is running, or being captured
        self.owners = weakref.WeakKeyDictionary[Any, Owner]()  # by manager
        # Each manager's session and largest size.
        self.captured = weakref.WeakKeyDictionary[Any, tuple[str, int]]()
        self.late: tuple[Any, Any] | None = None  # the manager and batch of a running late capture
        self.target_lacks_graph = False  # in the running step
        self.eager_builders: weakref.WeakSet[Any] = weakref.WeakSet()  # told that no graph runs
        self.reservation: object = None  # keeps the room for late graphs from the KV cache

    def _drop_batch(self, dead_worker: object) -> None:
        """Its metadata leads to the KV cache. Up to 0.30, a deleted engine does not shut down."""
        self.batch = Batch(is_live=False)

    @property
    def config(self) -> Any:
        return self.worker().vllm_config

    @property
    def world(self) -> Any:
        """The group that commits together. Elastic engines change in number, so each is alone."""
        groups, is_elastic = parallel_state(), self.config.parallel_config.enable_elastic_ep
        return (groups.get_tp_group() if is_elastic else groups.get_world_group()).cpu_group


states: list[WorkerState] = []
"""A process may hold several engines. The last state is that of the active worker."""


def close_deleted_workers() -> None:
    """A program may free an engine by deleting it, which calls no ``shutdown()``."""
    for state in [state for state in states if state.worker() is None]:
        states.remove(state)
        state.shutdown.close()


def activate(this: Any) -> WorkerState | None:
    """Return the state of a worker or of its runner, and make it the active one."""
    for state in states:
        worker = state.worker()
        if this is worker or this is getattr(worker, "model_runner", None):
            if state is not states[-1]:
                states[:] = [*(other for other in states if other is not state), state]
            return state
    return None


def for_worker(wrapper: Wrapper) -> Wrapper:
    """Pass the state of the worker or runner whose method is called, and make it the active one."""

    def with_state(original: Function, this: Any, *args: Any, **kwargs: Any) -> Any:
        if (state := activate(this)) is None:
            return original(this, *args, **kwargs)
        return wrapper(state, original, this, *args, **kwargs)

    return with_state


def for_active_worker(wrapper: Wrapper) -> Wrapper:
    """Pass the active worker's state, for a function that belongs to no worker."""

    def with_state(original: Function, *args: Any, **kwargs: Any) -> Any:
        if not states:
            return original(*args, **kwargs)
        return wrapper(states[-1], original, *args, **kwargs)

    return with_state


def parallel_state() -> Any:
    return importlib.import_module("vllm.distributed.parallel_state")


def envs() -> Any:
    return importlib.import_module("vllm.envs")


def _holders() -> Iterator[tuple[str, Any]]:
    for name, reference in list(parallel_state()._groups.items()):
        yield name, getattr(reference(), "device_communicator", None)


def _flashinfer() -> list[tuple[str, object]]:
    """Return the workspaces of the fused all-reduce and norm, which belong to no group."""
    module = sys.modules.get(FLASHINFER)
    found = (getattr(module, name, None) for name in ("_fi_ar_workspace", "_fi_ar_quant_workspace"))
    return [(f"flashinfer/{type(each).__name__}", each) for each in found if each is not None]
