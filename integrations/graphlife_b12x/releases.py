"""Every place in b12x that the adapter touches."""

import importlib
import importlib.metadata
from typing import Any

import attrs

from graphlife import GraphlifeError
from graphlife.adapters import Seam

TESTED = ("1.1.0", "1.5.1")

# Not the package above them, whose exports import a kernel compiler.
_ONE_SHOT = "b12x.comm.pcie.pcie_oneshot"
_DCP = "b12x.comm.pcie.pcie_dcp_a2a"

TEARDOWN = Seam("teardown", f"{_ONE_SHOT}:_coordinated_close_channels", "channels exchange_group")


@attrs.frozen
class Kind:
    """One of b12x's pools, and the methods of its channels with their first parameters."""

    name: str
    module: str
    channel: str
    calls: dict[str, str]

    def check(self) -> str:
        """Names the installed release, or raises with all that it lacks."""
        release = _installed()
        teardown = dict.fromkeys(("_close_ipc_imports_strict", "_free_ipc_exports_strict"), "")
        seams = [
            self._pool_seam(".__init__", "self rank world_size device"),
            self._pool_seam(".for_stream", "self"),
            self._pool_seam(".close", "self"),
            TEARDOWN,
            *(
                Seam(self.name, f"{self.module}:{self.channel}.{method}", f"self {parameters}")
                for method, parameters in (self.calls | teardown).items()
            ),
        ]
        troubles = [trouble for seam in seams if (trouble := seam.trouble())]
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


class NoChannel:
    """Takes a rank that has no channel through the barriers of a teardown, which it would skip."""

    def _close_ipc_imports_strict(self) -> None:
        pass

    def _free_ipc_exports_strict(self) -> None:
        pass


def _installed() -> str:
    try:
        version = importlib.metadata.version("b12x")
    except importlib.metadata.PackageNotFoundError as error:
        raise GraphlifeError(f"b12x is not installed. Install {' or '.join(TESTED)}.") from error
    return f"b12x {version}{'' if version in TESTED else ' (untested)'}"
