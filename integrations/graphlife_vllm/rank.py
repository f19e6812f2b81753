"""The workers of this process, and their groups."""

import contextlib
import importlib
import logging
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from graphlife.engine import Dispatch, Engine, Hook, Natives, Settings, Survey
from graphlife_vllm import releases

logger = logging.getLogger("vllm.graphlife")  # which vLLM's handlers print


@attrs.define(eq=False)
class Rank:
    """What the hooks share.

    Attributes:
        worker: A weak reference, since the worker leads to the weights and caches.
        profile: While vLLM profiles, what ends the transaction that its capture opens.
    """

    engine: Engine
    worker: Callable[[], Any]
    features: Survey
    dispatch: Dispatch
    profile: contextlib.ExitStack | None = None

    @property
    def config(self) -> Any:
        return self.worker().vllm_config

    @property
    def everyone(self) -> Any:
        """The group that commits together. Elastic engines change in number, so each is alone."""
        state, is_elastic = parallel_state(), self.config.parallel_config.enable_elastic_ep
        return (state.get_tp_group() if is_elastic else state.get_world_group()).cpu_group


_ranks: list[Rank] = []
"""A process may hold several engines. The last is the one whose worker acted most recently."""


def start(settings: Settings, worker: Any, features: Survey) -> Rank:
    natives = Natives(_device_communicators, lambda n: n.destroy(), releases.flashinfer_workspaces)
    engine = Engine(settings, worker.device, natives)
    _ranks.append(Rank(engine, weakref.ref(worker), features, Dispatch(engine, features)))
    return _ranks[-1]


def forget(here: Rank) -> Engine:
    _ranks.remove(here)
    return here.engine


def stop_the_dropped() -> None:
    """A program may free an engine by deleting it, which calls no ``shutdown()``."""
    for here in [here for here in _ranks if here.worker() is None]:
        forget(here).close()


def latest(hook: Hook) -> Hook:
    """For a method that belongs to no worker: it serves the one that is at work."""

    def hooked(original: Hook, *args: Any, **kwargs: Any) -> Any:
        return hook(_ranks[-1], original, *args, **kwargs) if _ranks else original(*args, **kwargs)

    return hooked


def its_own(hook: Hook) -> Hook:
    """For a method of a worker, or of its runner."""

    def hooked(original: Hook, subject: Any, *args: Any, **kwargs: Any) -> Any:
        for here in _ranks:
            worker = here.worker()
            if subject is worker or subject is getattr(worker, "model_runner", None):
                _ranks.remove(here)
                _ranks.append(here)
                return hook(here, original, subject, *args, **kwargs)
        return original(subject, *args, **kwargs)

    return hooked


def parallel_state() -> Any:
    return importlib.import_module("vllm.distributed.parallel_state")


def _device_communicators() -> Iterator[tuple[str, Any]]:
    for name, reference in list(parallel_state()._groups.items()):
        if (communicator := getattr(reference(), "device_communicator", None)) is not None:
            yield name, communicator
