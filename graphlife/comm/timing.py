"""Times an operation's schedules, and the group's own collective, on all ranks together."""

import functools
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from graphlife import _torch_compat
from graphlife.comm.backend import Call, Kernels
from graphlife.comm.channel import Channel
from graphlife.comm.fallback import CallSite, Fallback
from graphlife.comm.identity import Identity
from graphlife.comm.layout import Layout
from graphlife.comm.operators import new_gathered, new_merged, new_sum
from graphlife.comm.schedules import GROUP, Operation, Schedule
from graphlife.comm.symmetric_buffer import SymmetricBuffer
from graphlife.core.consensus.store_group import StoreGroup
from graphlife.core.scope import Scope

LARGEST = 4 << 20

_HEADS, _DIM = 4, 512  # of one rank, so a token is 4 KiB
_SAMPLES = 5
_SAMPLE_SECONDS, _MOST_CALLS = 150e-6, 16
_CLOSE, _SPREAD = 1.5, 1.2
_LONGEST_HOLD, _CYCLES_PER_SECOND = 5e-3, 2e9

Samples = dict[str, list[float]]
"""The seconds of one call on the slowest rank, by schedule or `GROUP`."""


def fastest(samples: Samples) -> dict[str, float]:
    """Return each contender's time. Other work on the machine can only lengthen a sample."""
    return {name: min(seconds) for name, seconds in samples.items()}


def is_steady(samples: Samples) -> bool:
    """Return whether most samples agree, for each contender that is close to winning."""
    best = min(fastest(samples).values())
    close = (seconds for seconds in samples.values() if min(seconds) <= _CLOSE * best)
    return all(statistics.median(seconds) <= _SPREAD * min(seconds) for seconds in close)


class Timer:
    """Calls the contenders eagerly, in bf16, on a channel that it opens in ``scope``.

    Its methods are collective, and return the same on every rank. Without a ``fallback``, only the
    schedules are timed.

    Attributes:
        slowest_clock: When the slowest rank was done with the latest samples, in seconds since
            `restart_clock`. Ranks share it, so they can all stop at one point.
    """

    def __init__(
        self,
        scope: Scope,
        group: StoreGroup,
        transport: str,
        kernels: Kernels,
        fallback: Fallback | None,
        operations: Iterable[Operation],
    ) -> None:
        self._scope, self._kernels, self._fallback = scope, kernels, fallback
        self._world = len(group.ranks)
        self._schedules = {
            operation: [each for each in operation.schedules if each in kernels.schedules]
            for operation in operations
        }
        calls = ((op, each, LARGEST) for op, found in self._schedules.items() for each in found)
        self._layout = Layout.fitting(self._world, calls)
        buffer = SymmetricBuffer(scope, group, transport, self._layout.nbytes)
        self._channel = Channel(buffer, scope.name, lambda: None)
        self._channel.open()
        self._device_seconds: dict[tuple[Operation, str], float] = {}
        self._host_seconds: dict[tuple[Operation, str], float] = {}
        self.restart_clock()

    def restart_clock(self) -> None:
        self._began, self.slowest_clock = time.monotonic(), 0.0

    def sizes(self, operation: Operation) -> list[int]:
        """Return sizes that double, from one token up to `LARGEST`."""
        token = self._heads(operation) * _DIM * torch.bfloat16.itemsize
        return [token << n for n in range((LARGEST // token).bit_length())]

    def latency(self, operation: Operation) -> float:
        """Return the time of the smallest push, from few calls."""
        calls, _ = self._prepare(operation, self.sizes(operation)[0])
        return min(self._sample(operation, {Schedule.PUSH: calls[Schedule.PUSH]})[Schedule.PUSH])

    def wrong_result(self, operation: Operation, nbytes: int) -> str | None:
        """Call each contender once. Say so if one's result differs from the first one's."""
        calls, result = self._prepare(operation, nbytes)
        (first, call), *others = calls.items()
        call()
        expected, matches = result.clone(), {}
        for name, call in others:
            result.fill_(torch.nan)
            call()
            matches[name] = torch.isclose(result, expected, rtol=0.05, atol=0.1).all()
        self._scope.wait_for_device()
        wrong = next((name for name, is_close in matches.items() if not is_close), None)
        found = self._scope.agree("the results", wrong).payloads
        for rank, name in found.items():
            return f"on rank {rank}, {operation} by {name} differs from that by {first}"
        return None

    def sample(self, operation: Operation, nbytes: int) -> Samples:
        return self._sample(operation, self._prepare(operation, nbytes)[0])

    def _heads(self, operation: Operation) -> int:
        return _HEADS * (self._world if operation is Operation.LSE_REDUCE else 1)

    def _prepare(
        self, operation: Operation, nbytes: int
    ) -> tuple[dict[str, Callable[[], None]], Tensor]:
        """Return each contender's call, and the tensor that it fills."""
        device, text = self._scope.device.name, f"{operation} of {nbytes} bytes"
        shape = nbytes // self.sizes(operation)[0], self._heads(operation), _DIM
        generator = torch.Generator(device).manual_seed(self._channel.buffer.index)
        x = torch.rand(shape, generator=generator, dtype=torch.bfloat16, device=device)
        operands: tuple[Any, ...]
        if operation is Operation.LSE_REDUCE:
            result, no_lse = new_merged(x, self._world, return_lse=False, head_major=False)
            operands = x, x[..., 0].float(), "e", result, no_lse
        else:
            is_sum = operation is Operation.ALL_REDUCE
            operands = x, (result := new_sum(x) if is_sum else new_gathered(x, self._world))

        calls: dict[str, Callable[[], None]] = {}
        if self._fallback is not None:
            site = CallSite(text, self._scope, None)
            self._fallback.meet(site)
            calls[GROUP] = functools.partial(getattr(self._fallback, operation), site, *operands)
        for schedule in self._schedules[operation]:
            call = Call(self._channel, self._layout, schedule, Identity.of(f"{text} by {schedule}"))
            calls[schedule] = functools.partial(getattr(self._kernels, operation), call, *operands)
        return calls, result

    def _sample(self, operation: Operation, calls: dict[str, Callable[[], None]]) -> Samples:
        """Sample until each contender has made enough calls to hide what a sample itself costs."""
        for _ in range(_MOST_CALLS.bit_length()):
            counts = {name: self._count((operation, name)) for name in calls}
            samples = self._sample_once(operation, calls)
            if all(self._count((operation, name)) <= 2 * counts[name] for name in calls):
                break
        return samples

    def _count(self, key: tuple[Operation, str]) -> int:
        known = self._device_seconds.get(key, _SAMPLE_SECONDS)
        return max(1, min(_MOST_CALLS, round(_SAMPLE_SECONDS / known)))

    def _sample_once(self, operation: Operation, calls: dict[str, Callable[[], None]]) -> Samples:
        """The contenders take turns, so that a drift of the clocks meets all alike."""
        turns = [name for _ in range(_SAMPLES) for name in calls]
        readers = [self._run((operation, name), calls[name]) for name in turns]
        self._scope.wait_for_device()
        own = [time.monotonic() - self._began, *(read() for read in readers)]
        by_rank = self._scope.agree("the times", own).payloads.values()
        self.slowest_clock, *slowest = map(max, zip(*by_rank, strict=True))
        samples = {name: slowest[n :: len(calls)] for n, name in enumerate(calls)}
        self._device_seconds |= {(operation, name): min(samples[name]) for name in calls}
        return samples

    def _run(self, key: tuple[Operation, str], call: Callable[[], None]) -> Callable[[], float]:
        """Issue one sample. Return a function that reads its time, once the device is idle.

        A GPU is held back until the host has issued all the calls, as the host is the slower one.
        An untimed call then lines the ranks up.
        """
        count = self._count(key)
        if not self._scope.is_cuda:
            call()
            began = time.perf_counter()
            for _ in range(count):
                call()
            seconds = (time.perf_counter() - began) / count
            return lambda: seconds

        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        stream = torch.cuda.current_stream(self._scope.device.name)
        hold = min(_LONGEST_HOLD, 2 * (count + 1) * self._host_seconds.get(key, _LONGEST_HOLD))
        with torch.cuda.device(stream.device):
            _torch_compat.spin(round(hold * _CYCLES_PER_SECOND))
        began = time.perf_counter()
        call()
        start.record(stream)
        for _ in range(count):
            call()
        end.record(stream)
        self._host_seconds[key] = (time.perf_counter() - began) / (count + 1)
        return lambda: float(start.elapsed_time(end)) / 1e3 / count
