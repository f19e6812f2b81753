"""The public names. Importing them joins the upper layers to the core."""

import graphlife.nccl as nccl
import graphlife.testing as testing
from graphlife import audit, devices, resources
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

devices.register()
resources.register()
audit.register()
