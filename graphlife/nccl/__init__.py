"""Tracks the NCCL groups and registrations that graphs use, and releases the graphs first."""

from graphlife.nccl.policy import configure_graph_registration

__all__ = ["configure_graph_registration"]
