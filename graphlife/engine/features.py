"""Tracks which of an adapter's features are on, and logs that in one line at boot."""

import logging
from collections.abc import Mapping
from typing import Self

import attrs
import torch

from graphlife.core import events
from graphlife.core.errors import GraphlifeError
from graphlife.core.identity import global_rank
from graphlife.engine.hook_points import HookPoint, Wrapper, is_wrapped
from graphlife.nccl import configure_graph_registration, groups

CAPTURE = "capture"
RECAPTURE = "recapture"
UPDATES = "weight updates"
PROFILING = "profiling"
AR_GUARD = "custom all-reduce guard"
SLEEP = "sleep"
SHUTDOWN = "shutdown"
ALL_REDUCE = "all-reduce"
FUSED_NORM = "fused norm"
DCP = "DCP"
OUTPUT_CHECK = "output check"
CHECK = "check against eager"
BY_SIZE = "capture by size"
STEPS = "step counts"
METRICS = "metrics"

_NEEDED_BY = {
    CAPTURE: (RECAPTURE, UPDATES, PROFILING, CHECK, ALL_REDUCE, DCP, STEPS),
    UPDATES: (BY_SIZE,),
    OUTPUT_CHECK: (ALL_REDUCE, DCP),
}


@attrs.frozen
class FeatureSet:
    """The features of one engine. In strict mode, whatever is missing or unknown stops the boot.

    Attributes:
        off: The reason for each feature that was wanted and is not available.
        details: What the boot line adds to a feature that is on.
        unknown: The releases, devices and back ends that graphlife does not know, each with its
            consequence.
    """

    engine: str
    is_strict: bool
    on: list[str]
    off: dict[str, str] = attrs.Factory(dict)
    details: dict[str, str] = attrs.Factory(dict)
    unknown: dict[str, str] = attrs.Factory(dict)
    _wrapped: list[HookPoint] = attrs.Factory(list)

    def switch_off(self, feature: str, reason: str) -> None:
        if feature not in self.on:
            return
        self.on.remove(feature)
        self.off[feature] = reason
        if feature == ALL_REDUCE and FUSED_NORM in self.on:  # a part of it, so it needs no reason
            self.on.remove(FUSED_NORM)
        for dependent in _NEEDED_BY.get(feature, ()):
            self.switch_off(dependent, f"it needs {feature}")

    def mark_missing(self, reasons: Mapping[str, str]) -> None:
        if reasons and self.is_strict:
            listed = "".join(f"\n  - {feature}: {why}" for feature, why in reasons.items())
            raise GraphlifeError(
                f"{self.engine} lacks what graphlife hooks into. Use a tested release, or unset "
                f"GRAPHLIFE_STRICT to go on without these:{listed}"
            )
        # What others need goes last, so that those keep their own reasons.
        for feature in sorted(reasons, key=lambda each: len(_NEEDED_BY.get(each, ()))):
            self.switch_off(feature, reasons[feature])

    def mark_unknown(self, what: str, consequence: str) -> None:
        if self.is_strict:
            raise GraphlifeError(
                f"graphlife does not know {what}, so {consequence}. Use a set-up that it supports, "
                "or unset GRAPHLIFE_STRICT to go on."
            )
        self.unknown[what] = consequence

    def refuse_device(self, device_type: str) -> None:
        rocm = " of ROCm" if torch.version.hip else ""
        self.mark_unknown(f"the device {device_type!r}{rocm}", "every feature stays off")
        self.on.clear()

    def wrap(self, point: HookPoint, wrapper: Wrapper) -> None:
        """Wrap ``point`` if its feature is on. The wrapper is skipped once the feature is off."""
        if point.feature in self.on and point.is_needed():
            point.wrap(wrapper, lambda: point.feature in self.on)
            self._wrapped.append(point)

    def check_wrappers(self) -> None:
        """Switch off each feature whose wrapper another plugin, or a model's code, has replaced."""
        lost = (point for point in self._wrapped if not is_wrapped(point.find()))
        self.mark_missing({each.feature: f"other code has replaced {each.path}" for each in lost})

    def check_backends(self) -> None:
        """Note unknown back ends. Call it once the engine has made its process groups."""
        for name in groups.unknown_backends():
            what = f"the process-group back end {name!r}"
            self.mark_unknown(what, groups.OFF_FOR_UNKNOWN_BACKENDS)

    def configure_registration(self, pausable_pool: bool) -> None:
        is_on = configure_graph_registration(pausable_pool=pausable_pool).enabled
        self.details[CAPTURE] = f"NCCL graph registration {'on' if is_on else 'off'}"

    def log(self, logger: logging.Logger) -> None:
        details = self.details
        on = ", ".join(f"{f} ({details[f]})" if f in details else f for f in self.on) or "nothing"
        off = "".join(f"; {feature} is off: {reason}" for feature, reason in self.off.items())
        off += "".join(f"; {what} is unknown, so {then}" for what, then in self.unknown.items())
        fields = {"on": self.on, "off": self.off, "unknown": self.unknown, "details": details}
        events.info("adapter.hooked", engine=self.engine, **fields)
        level = logging.WARNING if off else logging.INFO
        logger.log(level, "graphlife on rank %d of %s: %s%s", global_rank(), self.engine, on, off)

    def copy(self) -> Self:
        """Return a set for one of several engines in a process."""
        on, off, unknown = self.on.copy(), self.off.copy(), self.unknown.copy()
        return type(self)(self.engine, self.is_strict, on, off, unknown=unknown)


def first_reason(obstacles: Mapping[str, object]) -> str | None:
    """Return the first reason whose condition holds."""
    return next((reason for reason, is_true in obstacles.items() if is_true), None)
