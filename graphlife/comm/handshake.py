"""A new communicator's ranks agree on its name, transport and plans, so that no call has to."""

import os
import socket
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import attrs
import torch

from graphlife.comm import calibration
from graphlife.comm.backend import Kernels
from graphlife.comm.calibration import Calibration, Topology
from graphlife.comm.channel_cache import standalone_transaction
from graphlife.comm.probe import probe
from graphlife.core import events
from graphlife.core.consensus.store_group import StoreGroup
from graphlife.core.device import TRANSPORTS, Device
from graphlife.core.errors import UsageError
from graphlife.core.scope import Scope, current_scope
from graphlife.core.settings import default_tuning

_next_number = 0


@attrs.frozen
class Handshake:
    """What all ranks agreed on: a ``topology``, or else the reason why the kernels are disabled.

    ``may_tune`` is false if any rank is capturing, or has switched tuning off.
    """

    name: str
    disabled_reason: str | None = None
    topology: Topology | None = None
    calibration: Calibration | None = None
    may_tune: bool = False


def negotiate(
    kind: str,
    store_group: StoreGroup,
    device: Device,
    timeout: float,
    settings: dict[str, object],
    kernels: Kernels | str,
) -> Handshake:
    """Run the handshake, collectively. A rank that has no ``kernels`` passes the reason instead."""
    global _next_number
    offer = {
        "number": _next_number,
        "settings": {**settings, "device": device.name.type},
        "trouble": kernels if isinstance(kernels, str) else None,
        "host": _host(),
        "may_tune": default_tuning()
        and not device.is_capturing()
        and not calibration.is_overridden(),
        **_gpus(device.name),
    }
    ranks = tuple(sorted(store_group.ranks))
    with _scope_for(kind, store_group, device, timeout) as scope:
        offers = scope.agree(f"the making of {kind}", offer, ranks=ranks).payloads
        first = offers[ranks[0]]["settings"]
        if not (odd := [rank for rank in ranks if offers[rank]["settings"] != first]):
            number = max(offer["number"] for offer in offers.values())
            _next_number, name = number + 1, f"{kind}#{number}"
            if (reason := _why_disabled(offers)) or isinstance(kernels, str):
                return Handshake(name, reason)
            return _pick_transport(scope, store_group, name, offers, kernels)
    refusal = (
        f"{kind} has {first} on rank {ranks[0]}, but {offers[odd[0]]['settings']} on rank "
        f"{odd[0]}. Pass the same on every rank."
    )
    events.error("communicator.refused", refusal)
    raise UsageError(refusal)


def _scope_for(
    kind: str, group: StoreGroup, device: Device, timeout: float
) -> AbstractContextManager[Scope]:
    """Use the current scope if it spans the group, since a failing peer reports in its votes."""
    scope = current_scope()
    if scope is not None and scope.device is device and set(group.ranks) <= set(scope.ranks):
        return nullcontext(scope)
    return standalone_transaction(Scope.outermost(f"new {kind}", group, device, timeout))


def _pick_transport(
    scope: Scope, store_group: StoreGroup, name: str, offers: dict[int, Any], kernels: Kernels
) -> Handshake:
    asked, refusals = offers[store_group.rank]["settings"]["transport"], []
    for transport in TRANSPORTS if asked == "auto" else (asked,):
        error = _why_no_peer_access(offers) if transport == "peer" else None
        if not (error := error or probe(scope, store_group, name, transport, kernels)):
            break
        refusals.append(f"{transport} memory is unusable: {error}")
    else:
        return Handshake(name, "; ".join(refusals))
    if refusals:
        message = f"{name!r} uses {transport} memory, which is slower, because {refusals[0]}."
        events.warning("transport.replaced", message, name=name, transport=transport)

    topology = Topology(tuple(sorted(offer["place"] for offer in offers.values())), transport)
    # Only the lowest rank reads the file, since the ranks' files may differ.
    found = calibration.find(topology) if store_group.rank == min(offers) else None
    stored = found and found.as_json()
    shared = scope.agree(f"the plans of {name}", stored, ranks=tuple(sorted(offers))).payloads
    plans = next(map(Calibration.from_json, shared.values()), None)
    return Handshake(name, None, topology, plans, all(each["may_tune"] for each in offers.values()))


def _why_disabled(offers: dict[int, Any]) -> str | None:
    for rank, offer in offers.items():
        if offer["trouble"]:
            return f"rank {rank} cannot run the kernel: {offer['trouble']}"
        for peer, other in offers.items():
            if other["host"] != offer["host"]:
                return f"ranks {rank} and {peer} are on different hosts or in different containers"
    return None


def _why_no_peer_access(offers: dict[int, Any]) -> str | None:
    for rank, offer in offers.items():
        for peer, other in offers.items():
            if other["gpu"] in offer["unreachable"]:
                return f"the GPU of rank {rank} has no access to that of rank {peer}"
    return None


def _host() -> list[str]:
    """Return an identity that is equal for processes that can open each other's memory handles."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    spaces = (Path("/proc/self/ns", name) for name in ("pid", "ipc"))
    return [
        boot.read_text() if boot.exists() else socket.gethostname(),
        *(str(space.readlink()) for space in spaces if space.is_symlink()),
        str(os.getuid()),
    ]


def _gpus(device: torch.device) -> dict[str, object]:
    """Name this rank's GPU and those it cannot reach, by UUID: indices differ between processes."""
    if device.type != "cuda":
        return {"gpu": None, "place": "cpu", "unreachable": []}
    gpus = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    unreachable = [
        str(gpu.uuid)
        for index, gpu in enumerate(gpus)
        if index != device.index and not torch.cuda.can_device_access_peer(device.index, index)
    ]
    own: Any = gpus[device.index]
    place = f"{own.name} at {own.pci_domain_id:04x}:{own.pci_bus_id:02x}:{own.pci_device_id:02x}"
    return {"gpu": str(own.uuid), "place": place, "unreachable": unreachable}
