"""The one meeting at which a communicator's ranks settle its name and whether kernels can run."""

import os
import socket
from pathlib import Path
from typing import Any

import attrs
import torch

from graphlife.core.device import Device
from graphlife.core.errors import UsageError
from graphlife.core.owner import Owner, current_owner
from graphlife.core.team import Team
from graphlife.resources.channels import alone

_made = 0


@attrs.frozen
class Handshake:
    """``obstacle`` says why the kernels cannot be used, in the same words on every rank."""

    name: str
    obstacle: str | None


def shake_hands(
    kind: str,
    team: Team,
    device: Device,
    timeout: float,
    settings: dict[str, object],
    trouble: str | None,
) -> Handshake:
    """Collective. ``trouble`` is what keeps this rank from running the kernels, if anything."""
    global _made
    offer = {
        "number": _made,
        "settings": {**settings, "device": device.name.type},
        "trouble": trouble,
        "host": _host(),
        **_gpus(device.name),
    }
    purpose, ranks = f"the making of {kind}", tuple(sorted(team.ranks))
    owner = current_owner()
    if owner is not None and set(ranks) <= set(owner.ranks):
        offers = owner.agree(purpose, offer, ranks=ranks).payloads
    else:
        with alone(Owner.outermost(f"new {kind}", team, device, timeout)) as owner:
            offers = owner.agree(purpose, offer).payloads

    first, *others = offers
    for rank in others:
        if offers[rank]["settings"] != offers[first]["settings"]:
            raise UsageError(
                f"{kind} has {offers[first]['settings']} on rank {first}, but "
                f"{offers[rank]['settings']} on rank {rank}. Pass the same on every rank."
            )
    number = max(offer["number"] for offer in offers.values())
    _made = number + 1
    return Handshake(f"{kind}#{number}", _obstacle(offers))


def _obstacle(offers: dict[int, Any]) -> str | None:
    for rank, offer in offers.items():
        if offer["trouble"]:
            return f"rank {rank} cannot run the kernel: {offer['trouble']}"
        for peer, other in offers.items():
            if other["host"] != offer["host"]:
                return f"ranks {rank} and {peer} are on different hosts or in different containers"
            if other["gpu"] in offer["unreachable"]:
                return f"the GPU of rank {rank} has no peer access to that of rank {peer}"
    return None


def _host() -> list[str]:
    """Equal for processes that can open each other's memory handles."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    spaces = (Path("/proc/self/ns", name) for name in ("pid", "ipc"))
    return [
        boot.read_text() if boot.exists() else socket.gethostname(),
        *(str(space.readlink()) for space in spaces if space.is_symlink()),
        str(os.getuid()),
    ]


def _gpus(device: torch.device) -> dict[str, object]:
    """This rank's GPU, and those it sees but cannot reach. Indices differ between processes."""
    if device.type != "cuda":
        return {"gpu": None, "unreachable": []}
    uuids = [
        str(torch.cuda.get_device_properties(i).uuid) for i in range(torch.cuda.device_count())
    ]
    unreachable = [
        uuid
        for index, uuid in enumerate(uuids)
        if index != device.index and not torch.cuda.can_device_access_peer(device.index, index)
    ]
    return {"gpu": uuids[device.index], "unreachable": unreachable}
