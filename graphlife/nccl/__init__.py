"""Decide whether NCCL may register the buffers of captured collectives."""

from graphlife.nccl.policy import configure_graph_registration

__all__ = ["configure_graph_registration"]
