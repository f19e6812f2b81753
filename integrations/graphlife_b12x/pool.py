"""Gives each session a b12x channel, and votes on a call before b12x launches its kernel."""

import contextlib
import contextvars
import functools
import inspect
import itertools
import logging
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

import graphlife
from graphlife import CaptureSession, GraphlifeError, UsageError, current_session
from graphlife.engine.dispatch import without_gradient
from graphlife.engine.graphs import compare_at_commit
from graphlife_b12x import releases
from graphlife_b12x.channel import Channel, Peers

_Fallback = TypeVar("_Fallback", graphlife.OneShotAllReduce, graphlife.DcpExchange)
DeviceLike = torch.device | str | int | None

_RESERVED = {"rank", "world_size", "exchange_group", "process_group", "single_channel"}
"""The options of a pool that the adapter sets."""

_HINT = "Pass tensors that fit the pool and, if this release takes one, a plan for that channel."

_log = logging.getLogger("graphlife")
_numbers: weakref.WeakKeyDictionary[dist.ProcessGroup, Iterator[int]] = weakref.WeakKeyDictionary()


class Pool(Generic[_Fallback]):
    def __init__(
        self,
        kind: releases.PoolKind,
        group: dist.ProcessGroup,
        device: DeviceLike,
        timeout: float,
        options: dict[str, Any],
        make_fallback: Callable[..., _Fallback],
    ) -> None:
        making = f"making of b12x {kind.name}"
        if not isinstance(group, dist.ProcessGroup):
            raise UsageError(
                f"the group of b12x {kind.name} is {group!r}. Pass a torch.distributed group that "
                "this rank belongs to."
            )
        if timeout is None:  # a CaptureSession would take it, and checks every other value
            raise UsageError(f"the timeout of b12x {kind.name} is None. Pass seconds.")
        chosen = ("cuda" if torch.cuda.is_available() else "cpu") if device is None else device
        with CaptureSession(making, group=group, device=chosen, timeout=timeout, audit="off"):
            self._peers = Peers(group, torch.empty(0, device=chosen).device, timeout)
            self._kind, self._release = kind, kind.check()
            self._takes_plans = kind.takes_plans()
            self._make_pool = self._pool_factory(kind, options)
            numbers = {name: v for name, v in sorted(options.items()) if isinstance(v, int)}
            self._peers.barrier(f"{self._release} with {numbers}")
        # Numbers are taken only after a vote, so ranks count alike whatever has failed before.
        self._name = f"b12x {kind.name}#{next(_numbers.setdefault(group, itertools.count()))}"
        self._openings = itertools.count()
        self._channels: dict[Hashable, Channel] = {}
        self._held: list[Channel] = []
        self._eager: list[CaptureSession] = []
        # An empty session holds nothing, and shutdown() closes it like any other.
        self._lifetime = contextvars.Context().run(_empty_session, self._name, self._peers)
        self._fallback: _Fallback | None = None
        if group.size() not in (sizes := kind.world_sizes()):
            self._fallback = make_fallback(group, device=device, timeout=timeout)
            message = (
                "[rank %d] %r skips b12x for graphlife's communicator: %s takes %s ranks, not %d."
            )
            _log.warning(message, dist.get_rank(), self._name, self._release, sizes, group.size())

    def warmup(self) -> Any:
        """Open the current session's channel, which cannot be done in a capture.

        Returns:
            b12x's own channel, to make plans for or to call directly, but never to close. It is
            ``None`` at a world size that b12x lacks.
        """
        if self._fallback is not None:
            self._fallback.warmup()
            return None
        return self._channel().native

    def close(self) -> None:
        """Release the eager channels. Repeatable; close the sessions that use it first."""
        if users := [repr(channel.name) for channel in self._held if not channel.is_released]:
            raise UsageError(
                f"cannot close {self._name!r} while a CaptureSession holds {', '.join(users)}. "
                "Close that first."
            )
        if _is_capturing(self._peers.device):
            raise UsageError(f"cannot close {self._name!r} during a capture. Close it afterwards.")
        if self._fallback is not None:
            self._fallback.close()
        with contextlib.ExitStack() as closing:  # one that fails holds back no other
            for session in (*self._eager, self._lifetime):
                closing.callback(session.close)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._name!r} on {self._peers.device}>"

    def _pool_factory(self, kind: releases.PoolKind, options: dict[str, Any]) -> Callable[[], Any]:
        """Return a maker of pools, once b12x has checked the options without allocating."""
        group, device = self._peers.group, self._peers.device
        known = set(inspect.signature(kind.pool()).parameters) - _RESERVED - {"device"}
        if unknown := sorted(set(options) - known):
            raise UsageError(
                f"b12x {kind.name} does not take {', '.join(unknown)}. Pass only these options of "
                f"{self._release}: {', '.join(sorted(known))}."
            )
        make_pool = functools.partial(
            kind.pool(),
            rank=group.rank(),
            world_size=group.size(),
            device=device,
            exchange_group=group,
            single_channel=True,  # which also frees the channel from one stream
            **options,
        )
        if group.size() in kind.world_sizes():
            if device.type != "cuda" and options.get("channel_factory") is None:
                raise UsageError(
                    f"b12x {kind.name} is on {device}, where b12x has no channels. Pass a CUDA "
                    "device, or a channel_factory."
                )
            pool, remedy = f"of its {kind.name} pool", "Correct them on every rank."
            with self._refusing(f"the options {pool}", remedy):
                make_pool(channel_factory=lambda stream: None).close()
            with self._refusing(f"the group {pool}", "Pass an NCCL group.", (RuntimeError,)):
                releases.GROUP_CHECK.find()(group)
        return make_pool

    def _channel(self) -> Channel:
        if self._lifetime.state != "committed":
            raise UsageError(f"{self._name!r} is closed. Make a new {type(self).__name__}.")
        session, device = current_session(), self._peers.device
        key: Hashable = None
        if session is not None:
            key = weakref.ref(session)
        elif _is_capturing(device):
            raise UsageError(
                f"{self._name!r} is being captured outside any CaptureSession of this thread, so "
                "nothing would keep its channel alive. Open one around the capture."
            )
        elif device.type == "cuda":
            key = torch.cuda.current_stream(device).cuda_stream
        channel = self._channels.get(key)
        if channel is None or channel.native is None:
            channel = self._open(session)
            self._channels = {k: c for k, c in self._channels.items() if c.native is not None}
            self._channels[key] = channel
        return channel

    def _open(self, session: CaptureSession | None) -> Channel:
        """Open a channel in its own session: nested in ``session``, or else closed by `close`."""
        whose = session.name if session else "eager"
        if _is_capturing(self._peers.device):
            raise UsageError(
                f"{whose!r} has no channel of {self._name!r}, and b12x cannot open one during a "
                "capture. Call warmup() in that CaptureSession before it."
            )
        holder = self._peers.session(self._name)
        if session is None:
            self._eager.append(holder)
        with holder:
            self._peers.barrier("opening")
            channel = Channel(f"{self._name}/{whose}#{next(self._openings)}", self._peers)
            holder.record(channel)
            if session is not None:
                self._held = [*(c for c in self._held if not c.is_released), channel]
            channel.open(self._make_pool)
        return channel

    def _call(
        self,
        method: str,
        inputs: dict[str, Tensor],
        outputs: Callable[[], dict[str, Sequence[int]]],
        plan: object,
        **keywords: object,
    ) -> Any:
        """Call b12x. ``outputs`` gives each output's keyword and shape, in the input's dtype."""
        for role, tensor in inputs.items():
            if not isinstance(tensor, Tensor):
                raise UsageError(f"{role} of {self._name!r} is {type(tensor)}. Pass a tensor.")
        channel, device = self._channel(), self._peers.device
        is_captured = _is_capturing(device)
        vote: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        call = ""
        if current_session() is not None:
            terms = [f"{tensor.dtype}{list(tensor.shape)}" for tensor in inputs.values()]
            terms += [f"{name}={value}" for name, value in keywords.items()]
            call = f"{self._name}.{method}({', '.join(terms)})"
        if call and not is_captured:
            # b12x's kernels wait for ever, so none starts unless its peers will start theirs. What
            # b12x goes on to check must be in this name, or be checked in the block.
            history = "" if self._release in releases.SAME_PROTOCOL_IN_CAPTURE else channel.history
            vote = self._peers.session(call + history, disposable=True)
        with vote:
            with self._refusing(f"{method} on {channel.name!r}", _HINT):
                keywords |= self._checked_plan(plan, channel)
                packed = [_packed(role, tensor.detach(), device) for role, tensor in inputs.items()]
            keywords |= {name: packed[0].new_empty(shape) for name, shape in outputs().items()}
        if is_captured:
            if device.type == "cuda":
                stream = torch.cuda.current_stream(device)
                channel.order_call(_capture_id(stream), stream)
            channel.history = channel.history or " after a failed captured call"
        with self._refusing(f"{method} on {channel.name!r}", _HINT):
            result = getattr(channel.native, method)(*packed, **keywords)
        if is_captured:
            channel.history = " after a captured call"
            compare_at_commit(call, self._peers.group)
        if isinstance(result, Tensor):
            return without_gradient(self._name, result, *inputs.values())
        return tuple(without_gradient(self._name, each, *inputs.values()) for each in result)

    def _checked_plan(self, plan: object, channel: Channel) -> dict[str, object]:
        if (plan is not None) != self._takes_plans:
            raise TypeError("it needs a 'plan'" if self._takes_plans else "it takes no 'plan'")
        if plan is None:
            return {}
        self._kind.check_plan(plan, channel.native, self._peers.device)
        return {"plan": plan}

    @contextlib.contextmanager
    def _refusing(
        self, what: str, remedy: str, errors: tuple[type[Exception], ...] = (TypeError, ValueError)
    ) -> Iterator[None]:
        try:
            yield
        except errors as error:
            raise UsageError(f"{self._release} refuses {what}: {error}. {remedy}") from error


def _empty_session(name: str, peers: Peers) -> CaptureSession:
    session = CaptureSession(name, device=peers.device, timeout=peers.timeout, audit="off")
    with session:
        pass
    return session


def _packed(role: str, tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a transposed or misaligned tensor, which b12x would pass to kernels that read flat."""
    if tensor.device != device:
        raise ValueError(f"{role} is on {tensor.device}, not {device}")
    if not tensor.is_contiguous() or tensor.data_ptr() % 16:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    return tensor.flatten().view(tensor.shape)  # b12x checks even the stride of a dimension of 1


def _capture_id(stream: torch.cuda.Stream) -> int:
    from cuda.bindings import driver

    status, _, number, *_ = driver.cuStreamGetCaptureInfo(stream.cuda_stream)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise GraphlifeError(
            f"cannot order b12x's calls on {stream}: {status.name}. Repeat the capture."
        )
    return int(number)


def _is_capturing(device: torch.device) -> bool:
    try:
        return torch.cuda.is_current_stream_capturing()
    except RuntimeError:
        if device.type == "cuda":
            raise
        return False  # without CUDA, torch answers only during a capture on the CPU
