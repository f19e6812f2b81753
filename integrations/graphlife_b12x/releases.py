"""Every place in b12x that the adapter touches."""

import importlib
import importlib.metadata
import importlib.util
import inspect
from typing import Any

import attrs
import torch

from graphlife import GraphlifeError
from graphlife.engine import Seam

TESTED = ("1.1.0", "1.5.1")
TESTED_COPIES = ("of FlashInfer 0.7.8",)

# Not the package above them, whose exports import a kernel compiler.
_ONE_SHOT = "b12x.comm.pcie.pcie_oneshot"
_DCP = "b12x.comm.pcie.pcie_dcp_a2a"

GROUP_CHECK = Seam("group", f"{_ONE_SHOT}:_object_broadcast_device", "group")
"""Raises for a group that b12x cannot exchange handles over."""

SAME_PROTOCOL_IN_CAPTURE = ("b12x 1.1.0",)
"""Releases in which a captured call changes nothing on the host."""

MAX_FUSED_ROWS = 36
"""A constant of the kernel, which Python cannot read in 1.1.0."""


@attrs.frozen
class Kind:
    """One of b12x's pools, and the methods of its channels with their first parameters."""

    name: str
    module: str
    channel: str
    calls: dict[str, str]

    def seams(self) -> list[Seam]:
        return [
            self._pool_seam(".__init__", "self rank world_size device"),
            self._pool_seam(".for_stream", "self"),
            self._pool_seam(".close", "self"),
            GROUP_CHECK,
            *(
                Seam(self.name, f"{self.module}:{self.channel}.{method}", f"self {parameters}")
                for method, parameters in self.calls.items()
            ),
        ]

    def check(self) -> str:
        """Names the installed release, or raises with all that it lacks."""
        version = installed()
        release = f"b12x {version}{'' if version in TESTED + TESTED_COPIES else ' (untested)'}"
        troubles = [trouble for seam in self.seams() if (trouble := seam.trouble())]
        if not troubles and self.takes_plans() and (trouble := self._plan_seam().trouble()):
            troubles = [trouble]
        if not troubles and not self.world_sizes():
            troubles = [f"{self.module}:SUPPORTED_WORLD_SIZES is missing"]
        if troubles:
            listed = "".join(f"\n  - {trouble}" for trouble in troubles)
            raise GraphlifeError(
                f"{release} lacks what graphlife needs of its {self.name} pool. "
                f"Install {' or '.join(TESTED)}.{listed}"
            )
        return release

    def pool(self) -> Any:
        return self._pool_seam("", "").find()

    def world_sizes(self) -> tuple[int, ...]:
        return tuple(getattr(importlib.import_module(self.module), "SUPPORTED_WORLD_SIZES", ()))

    def takes_plans(self) -> bool:
        call = Seam(self.name, f"{self.module}:{self.channel}.{next(iter(self.calls))}")
        return "plan" in inspect.signature(call.find()).parameters

    def check_plan(self, plan: object, native: object, device: torch.device) -> None:
        """b12x's own test that ``plan`` is prepared, and for this channel. It launches nothing."""
        gpu = device if device.type == "cuda" else None
        self._plan_seam().find()(plan, "comm.pcie", gpu).require_runtime(native)

    def _plan_seam(self) -> Seam:
        return Seam(self.name, f"{self.module}:require_prepared", "plan")

    def _pool_seam(self, member: str, parameters: str) -> Seam:
        return Seam(self.name, f"{self.module}:{self.channel}Pool{member}", parameters)


ALL_REDUCE = Kind(
    "all_reduce",
    _ONE_SHOT,
    "PCIeOneshotAllReduce",
    {"all_reduce": "inp", "all_reduce_fused_add_rms_norm": "inp residual weight epsilon"},
)
DCP = Kind(
    "dcp",
    _DCP,
    "PCIeDCPA2A",
    {"all_gather_heads": "local_input", "lse_reduce_scatter": "partial_output partial_lse"},
)


def all_seams() -> list[Seam]:
    return list(dict.fromkeys(ALL_REDUCE.seams() + DCP.seams()))


def installed() -> str:
    """b12x's release; or FlashInfer's, if ``import b12x`` gives the copy that ships in that."""
    if importlib.util.find_spec("b12x") is None:
        raise GraphlifeError(f"b12x is not installed. Install {' or '.join(TESTED)}.")
    if "/flashinfer/experimental/b12x/" in str(importlib.import_module("b12x").__file__):
        return f"of FlashInfer {importlib.metadata.version('flashinfer-python')}"
    return importlib.metadata.version("b12x")
