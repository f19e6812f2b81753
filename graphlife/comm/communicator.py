"""The communicators' base class: set-up, routing, and recording each call for the vote."""

import abc
import contextlib
import dataclasses
import weakref
from collections.abc import Iterator
from typing import ClassVar, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from graphlife.comm import identity, operators, timing
from graphlife.comm.backend import Call, Kernels
from graphlife.comm.channel_cache import ChannelCache
from graphlife.comm.fallback import CallSite, Fallback
from graphlife.comm.handshake import negotiate
from graphlife.comm.layout import Layout
from graphlife.comm.loader import load_kernels
from graphlife.comm.schedules import DEFAULT_CUTOFF, Operation, Plan, always, default_plan
from graphlife.comm.tuning import Tuner, WrongResult
from graphlife.core import dropped, events, ledger
from graphlife.core.attempt import meet_before, warming_up
from graphlife.core.capture import locate
from graphlife.core.consensus.manifest import Item
from graphlife.core.consensus.store_group import store_group_of
from graphlife.core.deadline import checked_timeout
from graphlife.core.device import TRANSPORTS
from graphlife.core.errors import UsageError, summarize
from graphlife.core.graph import GraphRecord
from graphlife.core.interrupts import shielded
from graphlife.core.scope import Scope
from graphlife.core.storages import describe, dtype_name
from graphlife.devices.selection import DeviceLike, resolve

LARGEST_CALL = 1 << 30


@dataclasses.dataclass(frozen=True)  # torch.compile can construct this, but not an attrs class
class Route:
    """Where a call goes, and why."""

    backend: Literal["kernel", "fallback"]
    reason: str


KERNEL = Route("kernel", "the kernel takes this dtype and size")


class Communicator(abc.ABC):
    _KIND: ClassVar[str]  # names the instances, and their source in kernels/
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
        """``capacities`` has each operation's largest size. ``None`` leaves that to its plan."""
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
        fallback = Fallback(group, store_group.ranks, self._device, timeout)
        self._fallback: Fallback | None = fallback
        self._logged_reasons: set[str] = set()
        self._positions = weakref.WeakKeyDictionary[GraphRecord, int]()
        self._names_threads = True  # an engine, which orders its own calls, turns this off

        kernels: Kernels | str
        try:
            kernels = load_kernels(self._KIND, self._device.name, store_group, timeout)
            self._kernels = kernels
        except RuntimeError as error:
            kernels = summarize(error)
        shared = {**settings, "transport": transport}
        agreed = negotiate(self._KIND, store_group, self._device, timeout, shared, kernels)
        self._name, self._disabled_reason = agreed.name, agreed.disabled_reason

        self._tuner: Tuner | None = None
        self._plans: dict[Operation, Plan] = {}
        measured: dict[Operation, Plan] = {}
        if agreed.topology is not None:
            transport = agreed.topology.transport
            where = agreed.name, store_group, self._device, agreed.topology
            self._tuner = Tuner(*where, self._kernels, fallback, timeout, [*capacities])
            try:
                measured = self._tuner.measured_plans(agreed.calibration, agreed.may_tune)
            except WrongResult as error:
                self._disabled_reason = f"{transport} memory is unusable: {error.args[0]}"
            else:
                self._plans = {op: self._plan(op, transport, measured.get(op)) for op in capacities}
        self._limits = {op: _limit(capacities[op], plan.cutoff) for op, plan in self._plans.items()}
        self._too_large = {  # built now, since torch.compile cannot trace formatting a number
            operation: Route("fallback", f"the tensor is above {operation}'s cutoff of {n} bytes")
            for operation, n in self._limits.items()
        }
        self._has_channels = any(self._limits.values())
        calls = (
            (operation, *call)
            for operation, plan in self._plans.items()
            for call in plan.largest(self._limits[operation])
        )
        self._layout = Layout.fitting(self._world, calls)
        self._channels = ChannelCache(
            agreed.name, store_group, self._device, transport, self._layout.nbytes, timeout
        )
        self._token = operators.order_token(self._device.name)
        operators.communicators[self._name] = self
        ledger.closers[self] = Communicator._stop
        weakref.finalize(self, _warn_if_unclosed, agreed.name, self._channels)
        events.info(
            "communicator.opened",
            name=agreed.name,
            ranks=store_group.ranks,
            transport=agreed.topology and transport,
            devices=agreed.topology and agreed.topology.devices,
            calibrated=bool(measured),
            cutoffs=self._limits,
            schedules={operation: plan.steps for operation, plan in self._plans.items()},
        )

    def warmup(self) -> None:
        """Do now what a first call would: open the current session's channel, and connect NCCL.

        Where the kernels cannot run, it logs that once and goes on.
        """
        fallback = self._require_open()
        site = self._call_site(f"the warm-up of {self._name}")
        self._open_channel(site.scope)
        if site.capture is None and fallback.backend == "nccl":
            fallback.meet(site)
            self._connect(fallback, site)

    @shielded
    def close(self) -> None:
        """Release the eager channels. Repeatable; close the sessions that use it first.

        Raises:
            ChannelBroken: An eager call failed, and no later one raised that. All is released.
        """
        if self._device.is_capturing():
            raise UsageError(f"cannot close {self._name!r} during a capture. Close it afterwards.")
        self._channels.require_unused()
        self._stop()
        self._channels.close()

    def __repr__(self) -> str:
        where = f"on {self._device.name}, ranks {self._ranks}"
        return f"<{type(self).__name__} {self._name!r} {where}>"

    @abc.abstractmethod
    def _connect(self, fallback: Fallback, site: CallSite) -> None:
        """Run each collective that this communicator may fall back on."""

    def _plan(self, operation: Operation, transport: str, measured: Plan | None) -> Plan:
        """Return a plan that has only schedules which this device's kernels can run."""
        plan = measured or default_plan(operation, self._world, transport)
        if all(schedule in self._kernels.schedules for _, schedule in plan.steps):
            return plan
        return always(self._kernels.schedules[0], plan.cutoff)

    def _open_channel(self, scope: Scope | None = None) -> int:
        """Open the scope's channel and return its size, or zero if no call would use a kernel."""
        if self._disabled_reason is not None:
            self._log_once(self._disabled_reason)
        return self._channels.for_call(scope).buffer.nbytes if self._has_channels else 0

    def _stop(self) -> None:
        if self._fallback is not None:
            self._fallback = self._tuner = None
            events.info("communicator.closed", name=self._name)

    def _route(self, operation: Operation, x: Tensor) -> Route:
        """Route by dtype and shape alone, so that ranks agree. ``torch.compile`` can trace this."""
        if self._disabled_reason is not None:
            return Route("fallback", self._disabled_reason)
        name = operation.value
        if x.dtype not in self._DTYPES[operation]:
            return Route("fallback", f"the {name} kernel does not take {dtype_name(x.dtype)}")
        if x.numel() * x.element_size() > self._limits[operation]:
            return self._too_large[operation]
        return KERNEL

    @contextlib.contextmanager
    def _calling(self, what: str, x: Tensor, route: Route) -> Iterator[CallSite]:
        """Wrap one call. If it succeeds, add it to the manifest that ranks compare in a vote."""
        fallback = self._require_open()  # compiled code may have dropped the guard on that
        tensor = describe(x.dtype, x.shape)
        site = self._call_site(f"{self._name}{what} of {tensor} by {route.backend}")
        if route.backend == "fallback":
            fallback.require_usable(self._name, route.reason, site)
            self._log_once(route.reason)
        yield site
        if site.capture is not None:
            site.capture.collectives.append(Item(site.text, self._ranks))
        elif site.scope is not None:
            site.scope.manifest.append(Item(site.text, self._ranks))

    @contextlib.contextmanager
    def _on_channel(self, site: CallSite, operation: Operation, x: Tensor) -> Iterator[Call]:
        """Take this call's turn on its channel. The block launches its kernels."""
        channel, schedule = self._channels.for_call(site.scope), self._plans[operation].schedule
        if (scope := warming_up()) is not None:
            meet_before(scope, self._ranks, channel.check)
        with channel.lock:
            channel.begin_call(site.capture)
            yield Call(channel, self._layout, schedule(x.nbytes), self._identify(site))

    @contextlib.contextmanager
    def _off_channel(
        self, site: CallSite, operation: Operation, x: Tensor, *results: Tensor
    ) -> Iterator[Fallback]:
        """Compare a call that is empty or falls back, since a peer's may be neither.

        The block fills the dense ``results``. They become NaN if the ranks' calls differ.
        """
        fallback = self._require_open()
        if not self._has_channels:
            with fallback.lock:
                fallback.meet(site)
                fallback.compare(site, self._identify(site), *results)
                yield fallback
            return
        with self._on_channel(site, operation, x) as call:
            self._kernels.compare(call, *results)
            if x.numel():
                if self._device.name.type == "cuda" and fallback.backend != "nccl":
                    torch.cuda.current_stream(self._device.name).synchronize()  # as gloo would
                    call.channel.check()
                fallback.meet(site)
            yield fallback
            self._kernels.spoil(call, *results)

    def _identify(self, site: CallSite) -> identity.Identity:
        """Positions count this communicator's calls alone: other groups' may differ by rank."""
        if (capture := site.capture) is not None:
            position = self._positions[capture] = self._positions.get(capture, 0) + 1
            place = identity.in_graph(capture.label, position)
        else:
            place = identity.in_thread() if self._names_threads else "eagerly"
        return identity.Identity.of(f"{site.text} {place}")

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

    def _call_site(self, text: str) -> CallSite:
        scope, capture = locate(self._device, repr(self._name), "its channel")
        if scope and (scope.device is not self._device or not set(self._ranks) <= set(scope.ranks)):
            raise UsageError(
                f"{self._name!r} spans ranks {list(self._ranks)} on {self._device.name}, but "
                f"{scope.name!r} spans {list(scope.ranks)} on {scope.device.name}. Give the "
                "CaptureSession that device, and a group that holds those ranks."
            )
        return CallSite(text, scope, capture)

    def _log_once(self, reason: str) -> None:
        if reason in self._logged_reasons:
            return
        self._logged_reasons.add(reason)
        if reason == self._disabled_reason and self._world > 1:
            message = f"{self._name!r} sends everything through torch.distributed: {reason}."
            events.warning("route.fallback", message, name=self._name, reason=reason)
        else:
            events.info("route.fallback", name=self._name, reason=reason)


def _limit(capacity: int | None, cutoff: int | None) -> int:
    if capacity is not None and cutoff is not None and 2 * cutoff > timing.LARGEST:
        cutoff = None  # the kernel won at the largest size that is timed
    known = [size for size in (capacity, cutoff) if size is not None]
    return min(*known, LARGEST_CALL) if known else DEFAULT_CUTOFF


def _warn_if_unclosed(name: str, channels: ChannelCache) -> None:
    channels.log_failures()  # or the report would blame a rank that crashed after giving up
    if scopes := channels.unreleased():
        for scope in scopes:
            events.info("session.dropped", session=scope.name)
        message = f"{name!r} was dropped with channels, which stay allocated."
        dropped.warn_once("communicator", f"{message} Call close() on every rank.")
