"""Decide whether NCCL may register the buffers of captured collectives."""

from graphlife.resources.nccl_policy import configure_graph_registration

__all__ = ["configure_graph_registration"]
