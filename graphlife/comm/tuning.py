"""Finds a group's plans by timing: quickly at its first use, or thoroughly for ``bench``."""

import contextlib
import time
from collections.abc import Iterator, Sequence

import attrs

from graphlife.comm import calibration, timing
from graphlife.comm.backend import Kernels
from graphlife.comm.calibration import Calibration, Topology
from graphlife.comm.channel_cache import standalone_transaction
from graphlife.comm.fallback import Fallback
from graphlife.comm.schedules import GROUP, Operation, Plan, fitted_plan
from graphlife.comm.timing import Timer
from graphlife.core import events, transaction
from graphlife.core.consensus.store_group import StoreGroup
from graphlife.core.device import Device
from graphlife.core.errors import GraphlifeError
from graphlife.core.release import as_error
from graphlife.core.scope import Scope, State

SECONDS = 2.5
"""What the samples at first use may take. The rest of 3 s is for their channel."""

SLOWEST_LATENCY = 200e-6
"""No link is this slow. Ranks that take turns on one GPU need milliseconds."""

_OUTRUN = 1.5  # once the group's collective is that much faster, larger sizes are left to it
_THOROUGH_ATTEMPTS, _THOROUGH_SECONDS = 5, 0.25  # for each size

Times = dict[Operation, dict[int, dict[str, float]]]
"""Seconds by operation, size and contender."""


class WrongResult(GraphlifeError):
    """Two contenders disagree, so the transport cannot be trusted."""


@attrs.frozen
class Tuner:
    """Measures ``operations`` for the communicator ``name``. Its methods are collective."""

    name: str
    group: StoreGroup
    device: Device
    topology: Topology
    kernels: Kernels
    fallback: Fallback
    timeout: float
    operations: Sequence[Operation]

    def measured_plans(self, stored: Calibration | None, may_tune: bool) -> dict[Operation, Plan]:
        """Return the ``stored`` plans, and tune the operations that have none.

        Raises:
            WrongResult: On every rank.
        """
        plans: dict[Operation, Plan] = {}
        for operation in self.operations:
            if stored and (plan := stored.plans.get(operation)):
                is_same_backend = stored.backend == self.fallback.backend
                plans[operation] = plan if is_same_backend else Plan(plan.steps)
        missing = [operation for operation in self.operations if operation not in plans]
        if missing and may_tune and self.kernels.is_worth_tuning:
            plans |= attrs.evolve(self, operations=missing)._tune()
        return plans

    def _tune(self) -> dict[Operation, Plan]:
        """Return the plans, which the lowest rank stores, or none if the times are in doubt."""
        began, scope = time.monotonic(), self._new_scope()
        try:
            with self._timer(scope) as timer:
                found = self._measure_quickly(timer)
        except (RuntimeError, OSError, MemoryError):
            abort = scope.abort  # with no error type, a peer or the store is lost
            if scope.state is not State.ROLLED_BACK or not abort or not abort.error_type:
                raise
            found = abort.reason
        seconds = time.monotonic() - began
        if isinstance(found, WrongResult):
            raise found
        if isinstance(found, str):
            message = (
                f"{self.name!r} uses the default schedules, as it could not be tuned: {found}. "
                "Run `graphlife bench` while the GPUs are idle."
            )
            events.warning("tuning.abandoned", message, name=self.name, seconds=seconds)
            return {}
        plans = {operation: fitted_plan(times) for operation, times in found.items()}
        events.info("tuning.finished", name=self.name, seconds=seconds)
        # Plans without a cutoff would keep a later NCCL group from measuring one.
        if self._rival and self._rival.backend and self.group.rank == min(self.group.ranks):
            calibration.extend(self.topology, Calibration(self._rival.backend, plans))
        return plans

    def thoroughly(self) -> Times:
        """Time every contender at every size, several times over."""
        times: Times = {operation: {} for operation in self.operations}
        with self._timer(self._new_scope()) as timer:
            for operation in self.operations:
                for nbytes in timer.sizes(operation):
                    if wrong := timer.wrong_result(operation, nbytes):
                        raise WrongResult(f"{wrong}. Do not use this transport here.")
                    timer.restart_clock()
                    samples = timer.sample(operation, nbytes)
                    for _ in range(_THOROUGH_ATTEMPTS - 1):
                        if timer.slowest_clock < _THOROUGH_SECONDS:
                            for name, more in timer.sample(operation, nbytes).items():
                                samples[name] += more
                    times[operation][nbytes] = timing.fastest(samples)
        return times

    @property
    def _rival(self) -> Fallback | None:
        """A cutoff must not send calls to a collective that graphs cannot hold."""
        return self.fallback if self.fallback.can_be_captured else None

    def _new_scope(self) -> Scope:
        """It is apart from the caller's session, which a failed measurement must not fail."""
        return Scope.outermost(f"{self.name}/tuning", self.group, self.device, self.timeout)

    @contextlib.contextmanager
    def _timer(self, scope: Scope) -> Iterator[Timer]:
        transport = self.topology.transport
        with standalone_transaction(scope):
            yield Timer(scope, self.group, transport, self.kernels, self._rival, self.operations)
            scope.agree("the end")
        if failures := transaction.close(scope):
            raise as_error(scope.name, failures)

    def _measure_quickly(self, timer: Timer) -> Times | WrongResult | str:
        """Return the times, or why there are none. Every rank returns the same."""
        if (latency := timer.latency(self.operations[0])) > SLOWEST_LATENCY:
            return f"a small call takes {latency * 1e3:.1f} ms, so other processes use the GPU"
        for operation in self.operations:  # NCCL connects here, as it would at its first call
            smallest, *_, largest = timer.sizes(operation)
            for nbytes in (smallest, largest):
                if wrong := timer.wrong_result(operation, nbytes):
                    return WrongResult(wrong)
        timer.restart_clock()
        times: Times = {operation: {} for operation in self.operations}
        for operation in self.operations:
            last_seconds = 0.0
            for nbytes in timer.sizes(operation):
                samples = None
                while samples is None or not timing.is_steady(samples):
                    if (before := timer.slowest_clock) + 2 * last_seconds > SECONDS:
                        cause = "are too slow" if samples is None else "are not steady"
                        return f"the times of {operation} {cause} at {nbytes} bytes"
                    samples = timer.sample(operation, nbytes)
                    last_seconds = timer.slowest_clock - before
                times[operation][nbytes] = found = timing.fastest(samples)
                best = min(seconds for name, seconds in found.items() if name != GROUP)
                if best > _OUTRUN * found.get(GROUP, best):
                    break
        return times
