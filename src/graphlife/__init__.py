"""CUDA graph capture as a transaction: all ranks keep everything, or all ranks keep nothing."""

from graphlife import audit as _audit
from graphlife import devices as _devices
from graphlife import nccl, testing
from graphlife import resources as _resources
from graphlife.audit.watch import watch
from graphlife.comm.all_reduce import OneShotAllReduce
from graphlife.comm.dcp import DcpExchange
from graphlife.core.auditing import Finding
from graphlife.core.errors import (
    CaptureAborted,
    ChannelBroken,
    GraphlifeError,
    StaleGraph,
    UsageError,
)
from graphlife.core.events import configure_logging
from graphlife.core.graph import Graph
from graphlife.core.ledger import Resource, live_resources
from graphlife.core.session import CaptureSession, current_session
from graphlife.resources.teardown import shutdown
from graphlife.resources.workspace import Workspace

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

_devices.register()
_resources.register()
_audit.register()
