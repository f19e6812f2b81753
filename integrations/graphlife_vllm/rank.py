"""The workers of this process, and their groups."""

import contextlib
import importlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch

from graphlife import DcpExchange, OneShotAllReduce
from graphlife.adapters import Engine, Settings, Survey

Hook = Callable[..., Any]


@attrs.define(eq=False)
class Rank:
    """What the hooks share.

    Attributes:
        worker: A weak reference, since the worker leads to the weights and caches.
        profile: While vLLM profiles, what ends the transaction that its capture opens.
        details: What the boot's line says of a feature.
        paused: The tags that are asleep.
        gathers: By the heads and length of a query.
        merges: By the heads and length of an output.
    """

    engine: Engine
    worker: Callable[[], Any]
    features: Survey
    announce: Callable[[], None] = attrs.field(init=False)
    details: dict[str, str] = attrs.Factory(dict)
    paused: set[str] = attrs.Factory(set)
    reduce: OneShotAllReduce | None = None
    reducing: object = None
    gathers: dict[tuple[int, ...], DcpExchange] = attrs.Factory(dict)
    merges: dict[tuple[int, ...], DcpExchange] = attrs.Factory(dict)
    gathering: object = None
    profile: contextlib.ExitStack | None = None

    @property
    def config(self) -> Any:
        return self.worker().vllm_config


_ranks: list[Rank] = []
"""A process may hold several engines. The last is the one whose worker acted most recently."""


def has_nvidia_driver() -> bool:
    """ROCm's devices are called ``cuda`` too."""
    return torch.version.cuda is not None


def start(settings: Settings, worker: Any, features: Survey) -> Rank:
    _ranks.append(Rank(Engine(settings, worker.device, _aborts), weakref.ref(worker), features))
    return _ranks[-1]


def stop(here: Rank) -> None:
    _ranks.remove(here)
    here.engine.close()


def stop_the_dropped() -> None:
    """A program may free an engine by deleting it, which calls no ``shutdown()``."""
    for here in [here for here in _ranks if here.worker() is None]:
        stop(here)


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


def device_communicators() -> Iterator[tuple[str, Any]]:
    for name, reference in list(parallel_state()._groups.items()):
        if (communicator := getattr(reference(), "device_communicator", None)) is not None:
            yield name, communicator


def _aborts() -> list[Callable[[], object]]:
    """Each is taken from vLLM, whose shutdown would otherwise abort it a second time."""
    aborts = []
    for _, communicator in device_communicators():
        if (nccl := getattr(communicator, "pynccl_comm", None)) is not None:
            communicator.pynccl_comm = None
            aborts.append(nccl.destroy)
    return aborts
