"""The worker of this process, and its groups."""

import importlib
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch

from graphlife import DcpExchange, OneShotAllReduce
from graphlife.adapters import Engine, Settings, Survey


@attrs.define
class Rank:
    """What the hooks share.

    Attributes:
        details: What the boot's line says of a feature.
        paused: The tags that are asleep.
        gathers: By the heads and length of a query.
        merges: By the heads and length of an output.
    """

    engine: Engine
    config: Any
    features: Survey
    announce: Callable[[], None] = attrs.field(init=False)
    details: dict[str, str] = attrs.Factory(dict)
    paused: set[str] = attrs.Factory(set)
    reduce: OneShotAllReduce | None = None
    reducing: object = None
    gathers: dict[tuple[int, ...], DcpExchange] = attrs.Factory(dict)
    merges: dict[tuple[int, ...], DcpExchange] = attrs.Factory(dict)
    gathering: object = None


_current: Rank | None = None


def has_nvidia_driver() -> bool:
    """ROCm's devices are called ``cuda`` too."""
    return torch.version.cuda is not None


def start(settings: Settings, worker: Any, features: Survey) -> Rank:
    global _current
    stop()
    _current = Rank(Engine(settings, worker.device, _aborts), worker.vllm_config, features)
    return _current


def stop() -> None:
    global _current
    ending, _current = _current, None
    if ending is not None:
        ending.engine.close()


def if_started(
    hook: Callable[..., Any], original: Callable[..., Any], *args: Any, **kw: Any
) -> Any:
    return original(*args, **kw) if _current is None else hook(_current, original, *args, **kw)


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
