"""CUDA graph capture as a transaction: all ranks keep everything, or all ranks keep nothing."""

import importlib as _importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from graphlife._api import (
        CaptureAborted,
        CaptureSession,
        ChannelBroken,
        DcpExchange,
        Finding,
        Graph,
        GraphlifeError,
        OneShotAllReduce,
        Resource,
        StaleGraph,
        UsageError,
        Workspace,
        configure_logging,
        current_session,
        live_resources,
        nccl,
        shutdown,
        testing,
        watch,
    )
else:

    def __getattr__(name: str) -> object:
        """Imports torch at first use, since ``graphlife report`` does without its 500 MiB."""
        if name not in __all__:
            raise AttributeError(f"module 'graphlife' has no attribute {name!r}")
        api = _importlib.import_module("graphlife._api")
        globals().update({public: getattr(api, public) for public in __all__})
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})


__all__ = [
    "CaptureAborted",
    "CaptureSession",
    "ChannelBroken",
    "DcpExchange",
    "Finding",
    "Graph",
    "GraphlifeError",
    "OneShotAllReduce",
    "Resource",
    "StaleGraph",
    "UsageError",
    "Workspace",
    "configure_logging",
    "current_session",
    "live_resources",
    "nccl",
    "shutdown",
    "testing",
    "watch",
]
