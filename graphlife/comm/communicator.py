"""What the communicators share: their making, their routes, and a call's record for the vote."""

import abc
import contextlib
import dataclasses
import functools
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from graphlife.comm.backend import Kernels, Lane, load_kernels
from graphlife.comm.channel_cache import Channels
from graphlife.comm.fallback import Fallback, Site
from graphlife.comm.handshake import shake_hands
from graphlife.comm.layout import Layout
from graphlife.comm.schedules import DEFAULT_CUTOFF, Operation, Plan, always, default_plan
from graphlife.core import events, ledger
from graphlife.core.capture import locate
from graphlife.core.consensus.manifest import Item
from graphlife.core.consensus.store_group import store_group_of
from graphlife.core.deadline import checked_timeout
from graphlife.core.device import TRANSPORTS
from graphlife.core.errors import UsageError, summarize
from graphlife.core.interrupts import shielded
from graphlife.core.scope import Scope
from graphlife.core.storages import describe, dtype_name
from graphlife.devices.selection import DeviceLike, resolve

LARGEST_CALL = 1 << 30

by_name: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
"""How an operator in a compiled graph finds its communicator."""


@dataclasses.dataclass(frozen=True)  # which torch.compile can make, unlike an attrs class
class Route:
    """Where a call goes, and why."""

    backend: Literal["kernel", "fallback"]
    reason: str


KERNEL = Route("kernel", "the kernel takes this dtype and size")


class Communicator(abc.ABC):
    _KIND: ClassVar[str]
    _DTYPES: ClassVar[dict[Operation, tuple[torch.dtype, ...]]]

    @shielded
    def __init__(
        self,
        group: dist.ProcessGroup,
        device: DeviceLike | None,
        transport: str,
        timeout: float,
        settings: dict[str, object],
        capacities: dict[Operation, int | None],
    ) -> None:
        """``capacities`` bound the kernels' sizes. ``None`` leaves that to the plan."""
        whose = type(self).__name__
        if transport not in ("auto", *TRANSPORTS):
            raise UsageError(
                f"the transport of {whose} is {transport!r}. Pass 'auto', 'peer' or 'host'."
            )
        store_group = store_group_of(group, whose)
        self._ranks = tuple(sorted(store_group.ranks))
        self._world = len(store_group.ranks)
        self._device = resolve(device, whose)
        timeout = checked_timeout(timeout, whose)
        fallback = Fallback(group, self._ranks, self._device, timeout)
        self._fallback: Fallback | None = fallback
        self._logged_reasons: set[str] = set()

        kernels: Kernels | str
        try:
            kernels = self._kernels = load_kernels(
                self._KIND, self._device.name, store_group, timeout
            )
        except RuntimeError as error:
            kernels = summarize(error)
        shared = {**settings, "transport": transport}
        met = shake_hands(self._KIND, store_group, self._device, timeout, shared, kernels)
        self._name, self._obstacle, self._topology = met.name, met.obstacle, met.topology

        self._plans: dict[Operation, Plan] = {}
        self._limits: dict[Operation, int] = {}
        if met.topology is not None:
            transport, measured = met.topology.transport, met.calibration
            stored = measured.plans if measured else {}
            is_same_backend = measured is not None and measured.backend == fallback.backend
            for operation, capacity in capacities.items():
                plan = stored.get(operation) or default_plan(operation, self._world, transport)
                self._plans[operation] = self._runnable(plan)
                self._limits[operation] = _limit(capacity, plan.cutoff if is_same_backend else None)
        self._above = {  # made now, since torch.compile cannot put a number into words
            operation: Route("fallback", f"the tensor is above {operation}'s cutoff of {n} bytes")
            for operation, n in self._limits.items()
        }
        calls = (
            (operation, schedule, nbytes)
            for operation, plan in self._plans.items()
            for schedule, nbytes in plan.largest(self._limits[operation])
        )
        self._layout = Layout.fitting(self._world, calls)
        self._channels = Channels(
            met.name, store_group, self._device, transport, self._layout.nbytes, timeout
        )
        self._turn = _turn_of(self._device.name)
        by_name[met.name] = self
        ledger.closers[self] = Communicator._stop
        weakref.finalize(self, _warn_if_unclosed, met.name, self._channels)
        events.info(
            "communicator.opened",
            name=met.name,
            ranks=store_group.ranks,
            transport=met.topology and transport,
            devices=met.topology and met.topology.devices,
            calibrated=met.calibration is not None,
            cutoffs=self._limits,
            schedules={operation: plan.steps for operation, plan in self._plans.items()},
        )

    def warmup(self) -> None:
        """Do now what a first call would: open the current owner's channel, and connect NCCL.

        Where the kernels cannot run, it logs that once and goes on.
        """
        fallback = self._require_open()
        site = self._site(f"the warm-up of {self._name}")
        self._open_channel(site.scope)
        if site.capture is None and fallback.backend == "nccl":
            self._connect(fallback, site)

    @shielded
    def close(self) -> None:
        """Release the eager channels. Repeatable; close the sessions that use it first."""
        if self._device.is_capturing():
            raise UsageError(f"cannot close {self._name!r} during a capture. Close it afterwards.")
        self._channels.require_unused()
        self._stop()
        self._channels.close()

    def __repr__(self) -> str:
        where = f"on {self._device.name}, ranks {self._ranks}"
        return f"<{type(self).__name__} {self._name!r} {where}>"

    @abc.abstractmethod
    def _connect(self, fallback: Fallback, site: Site) -> None:
        """Run each collective that this communicator may fall back on."""

    def _open_channel(self, scope: Scope | None = None) -> int:
        """Returns its bytes, or zero if there is no use for one."""
        if self._obstacle is not None:
            self._log_once(self._obstacle)
        return self._channels.for_call(scope).mesh.nbytes if any(self._limits.values()) else 0

    def _stop(self) -> None:
        if self._fallback is not None:
            self._fallback = None
            events.info("communicator.closed", name=self._name)

    def _runnable(self, plan: Plan) -> Plan:
        schedules = self._kernels.schedules
        return plan if all(s in schedules for _, s in plan.steps) else always(schedules[0])

    def _route(self, operation: Operation, x: Tensor) -> Route:
        """Only dtype and shape count, so ranks agree. ``torch.compile`` can trace it."""
        if self._obstacle is not None:
            return Route("fallback", self._obstacle)
        name = operation.value
        if x.dtype not in self._DTYPES[operation]:
            return Route("fallback", f"the {name} kernel does not take {dtype_name(x.dtype)}")
        if x.numel() * x.element_size() > self._limits[operation]:
            return self._above[operation]
        return KERNEL

    @contextlib.contextmanager
    def _calling(self, what: str, x: Tensor, route: Route) -> Iterator[Site]:
        """Around one call. If it ends well, it joins the manifest."""
        fallback = self._require_open()  # compiled code may have dropped the guard on that
        site = self._site(f"{self._name}{what} of {describe(x.dtype, x.shape)} by {route.backend}")
        if route.backend == "fallback":
            fallback.admit(self._name, route.reason, site)
            self._log_once(route.reason)
        yield site
        if site.capture is not None:
            site.capture.collectives.append(Item(site.text, self._ranks))
        elif site.scope is not None:
            site.scope.manifest.append(Item(site.text, self._ranks))

    def _lane(self, site: Site, operation: Operation, x: Tensor) -> Lane:
        channel = self._channels.for_call(site.scope)
        channel.admit(site.capture)
        return Lane(channel, self._layout, self._plans[operation].schedule(x.nbytes), x.nbytes)

    def _require_open(self) -> Fallback:
        if self._fallback is None:
            raise UsageError(f"{self._name!r} is closed. Make a new {type(self).__name__}.")
        return self._fallback

    def _check_tensor(self, tensor: Tensor, role: str) -> None:
        self._require_open()
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            raise UsageError(f"{role} of {self._name!r} is {type(tensor)}. Pass a dense tensor.")
        if tensor.device != self._device.name:
            raise UsageError(
                f"{role} is on {tensor.device}, but {self._name!r} is on {self._device.name}. "
                "Move the tensor, or make the communicator with that device."
            )

    def _refuse(self, tensor: Tensor, role: str, wanted: str) -> UsageError:
        found = describe(tensor.dtype, tensor.shape)
        return UsageError(f"{role} of {self._name!r} is {found}. Pass {wanted}.")

    def _site(self, text: str) -> Site:
        scope, capture = locate(self._device, repr(self._name), "its channel")
        if scope and (scope.device is not self._device or not set(self._ranks) <= set(scope.ranks)):
            raise UsageError(
                f"{self._name!r} spans ranks {list(self._ranks)} on {self._device.name}, but "
                f"{scope.name!r} spans {list(scope.ranks)} on {scope.device.name}. Give the "
                "CaptureSession that device, and a group that holds those ranks."
            )
        return Site(text, scope, capture)

    def _log_once(self, reason: str) -> None:
        if reason in self._logged_reasons:
            return
        self._logged_reasons.add(reason)
        if reason == self._obstacle and self._world > 1:
            message = f"{self._name!r} sends everything through torch.distributed: {reason}."
            events.warning("route.fallback", message, name=self._name, reason=reason)
        else:
            events.info("route.fallback", name=self._name, reason=reason)


@functools.cache
def _turn_of(device: torch.device) -> Tensor:
    """See ``operators.py``."""
    with torch.inference_mode(False):
        return torch.empty(0, device=device)


def _limit(capacity: int | None, cutoff: int | None) -> int:
    known = [size for size in (capacity, cutoff) if size is not None]
    return min(*known, LARGEST_CALL) if known else DEFAULT_CUTOFF


def _warn_if_unclosed(name: str, channels: Channels) -> None:
    if scopes := channels.unreleased():
        for scope in scopes:
            events.info("session.dropped", session=scope.name)
        warnings.warn(
            f"{name!r} was dropped with channels, which stay allocated. "
            "Call close() on every rank.",
            ResourceWarning,
            stacklevel=1,
        )
