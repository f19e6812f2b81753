"""CUDA graph capture as a transaction: all ranks keep everything, or all ranks keep nothing."""

import importlib as _importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import graphlife.nccl as nccl
    import graphlife.testing as testing
    from graphlife._runner import Runner
    from graphlife._session import CaptureSession, current_session
    from graphlife._shutdown import shutdown
    from graphlife._watch import watch
    from graphlife._workspace import Workspace
    from graphlife.comm.all_reduce import OneShotAllReduce
    from graphlife.comm.dcp import DcpExchange
    from graphlife.core.errors import (
        CaptureAborted,
        ChannelBroken,
        GraphlifeError,
        StaleGraph,
        UsageError,
    )
    from graphlife.core.events import configure_logging
    from graphlife.core.findings import Finding
    from graphlife.core.graph import Graph
    from graphlife.core.ledger import Resource, live_resources
else:
    _MODULES = (
        *("_runner", "_session", "_shutdown", "_watch", "_workspace"),
        *("comm.all_reduce", "comm.dcp"),
        *("core.errors", "core.events", "core.findings", "core.graph", "core.ledger"),
        *("nccl", "testing"),
    )

    def __getattr__(name: str) -> object:
        """Import the public names at first use, since ``graphlife report`` needs no torch."""
        if name not in __all__:
            raise AttributeError(f"module 'graphlife' has no attribute {name!r}")
        for module in _MODULES:
            found = vars(_importlib.import_module(f"graphlife.{module}"))
            globals().update({public: found[public] for public in found.keys() & __all__})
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
    "Runner",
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
