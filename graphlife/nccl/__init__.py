"""NCCL's registration policy, which graphs use which group, and the teardown of groups."""

from graphlife.nccl.policy import configure_graph_registration

__all__ = ["configure_graph_registration"]
