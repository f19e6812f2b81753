"""b12x's PCIe pools as graphlife resources: a channel for each session, which ends with it."""

from graphlife_b12x.communicators import AllReduce, DcpExchange

__all__ = ["AllReduce", "DcpExchange"]
