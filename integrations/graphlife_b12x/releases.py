"""The tested b12x releases, and the functions of b12x that the adapter calls."""

import importlib
import importlib.metadata
import importlib.util
from typing import Any

import attrs
import torch

from graphlife import GraphlifeError
from graphlife.engine.hook_points import HookPoint

TESTED = ("1.1.0", "1.5.1")
TESTED_COPIES = ("of FlashInfer 0.7.8",)

# Not the package above them, whose exports import a kernel compiler.
_ONE_SHOT = "b12x.comm.pcie.pcie_oneshot"
_DCP = "b12x.comm.pcie.pcie_dcp_a2a"

GROUP_CHECK = HookPoint("group", f"{_ONE_SHOT}:_object_broadcast_device", parameters="group")
"""Raises for a group that b12x cannot exchange handles over."""

SAME_PROTOCOL_IN_CAPTURE = ("b12x 1.1.0",)
"""Releases in which a captured call changes nothing on the host."""

MAX_FUSED_ROWS = 36
"""A constant of the kernel, which Python cannot read in 1.1.0."""


@attrs.frozen
class PoolKind:
    """One of b12x's pools. ``calls`` has its channels' methods, with their first parameters."""

    name: str
    module: str
    channel: str
    calls: dict[str, str]

    def hook_points(self) -> list[HookPoint]:
        return [
            self._member("Pool.__init__", "self rank world_size device"),
            self._member("Pool.for_stream"),
            self._member("Pool.close"),
            GROUP_CHECK,
            *(self._member(f".{name}", f"self {first}") for name, first in self.calls.items()),
        ]

    def check(self) -> str:
        """Return the name of the installed release, or raise with all that it lacks."""
        version = installed()
        release = f"b12x {version}{'' if version in TESTED + TESTED_COPIES else ' (untested)'}"
        reasons = [why for point in self.hook_points() if (why := point.missing_reason())]
        if not reasons and self.takes_plans() and (why := self._plan_point().missing_reason()):
            reasons = [why]
        if not reasons and not self.world_sizes():
            reasons = [f"{self.module}:SUPPORTED_WORLD_SIZES is missing"]
        if reasons:
            listed = "".join(f"\n  - {reason}" for reason in reasons)
            raise GraphlifeError(
                f"{release} lacks what graphlife needs of its {self.name} pool. "
                f"Install {' or '.join(TESTED)}.{listed}"
            )
        return release

    def pool(self) -> Any:
        return self._member("Pool").find()

    def world_sizes(self) -> tuple[int, ...]:
        return tuple(getattr(importlib.import_module(self.module), "SUPPORTED_WORLD_SIZES", ()))

    def takes_plans(self) -> bool:
        return self._member(f".{next(iter(self.calls))}").takes("plan")

    def check_plan(self, plan: object, native: object, device: torch.device) -> None:
        """Run b12x's test that ``plan`` is prepared for this channel. It launches nothing."""
        gpu = device if device.type == "cuda" else None
        self._plan_point().find()(plan, "comm.pcie", gpu).require_runtime(native)

    def _plan_point(self) -> HookPoint:
        return HookPoint(self.name, f"{self.module}:require_prepared", parameters="plan")

    def _member(self, suffix: str, parameters: str = "self") -> HookPoint:
        return HookPoint(self.name, f"{self.module}:{self.channel}{suffix}", parameters=parameters)


ALL_REDUCE = PoolKind(
    "all_reduce",
    _ONE_SHOT,
    "PCIeOneshotAllReduce",
    {"all_reduce": "inp", "all_reduce_fused_add_rms_norm": "inp residual weight epsilon"},
)
DCP = PoolKind(
    "dcp",
    _DCP,
    "PCIeDCPA2A",
    {"all_gather_heads": "local_input", "lse_reduce_scatter": "partial_output partial_lse"},
)

ALL_HOOK_POINTS = list(dict.fromkeys(ALL_REDUCE.hook_points() + DCP.hook_points()))


def installed() -> str:
    """Return b12x's release, or FlashInfer's if ``import b12x`` gives the copy that it ships."""
    if importlib.util.find_spec("b12x") is None:
        raise GraphlifeError(f"b12x is not installed. Install {' or '.join(TESTED)}.")
    if "/flashinfer/experimental/b12x/" in str(importlib.import_module("b12x").__file__):
        return f"of FlashInfer {importlib.metadata.version('flashinfer-python')}"
    return importlib.metadata.version("b12x")
