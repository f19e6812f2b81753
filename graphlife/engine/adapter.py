"""Starts an adapter: checks its table against the installed release, and installs its wrappers."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping

import attrs
import torch

from graphlife import _torch_compat
from graphlife.engine.features import (
    ALL_REDUCE,
    BY_SIZE,
    CHECK,
    DCP,
    FUSED_NORM,
    METRICS,
    OUTPUT_CHECK,
    STEPS,
    FeatureSet,
)
from graphlife.engine.hook_points import HookPoint
from graphlife.engine.settings import EngineSettings


@attrs.frozen
class Adapter:
    """What an engine's plugin is made of. ``installed`` returns the engine's release."""

    engine: str
    installed: Callable[[], str]
    tested: Collection[str]
    hook_points: Mapping[str, HookPoint]
    logger: logging.Logger
    _features: dict[EngineSettings, FeatureSet] = attrs.Factory(dict)

    def check(self, points: Iterable[HookPoint], settings: EngineSettings) -> FeatureSet:
        """Switch on each wanted feature whose hook points are all there. Only those are read."""
        is_wanted = dict.fromkeys((ALL_REDUCE, FUSED_NORM), settings.all_reduce) | {
            DCP: settings.dcp
        }
        is_wanted |= {OUTPUT_CHECK: any(is_wanted.values()), CHECK: settings.check}
        is_wanted[BY_SIZE] = bool(settings.policy)
        is_wanted |= dict.fromkeys((STEPS, METRICS), settings.stall is not None)
        reasons: dict[str, str | None] = {}
        for point in points:
            if is_wanted.get(point.feature, True) and point.is_needed():
                reasons[point.feature] = reasons.get(point.feature) or point.missing_reason()
        found = FeatureSet(f"{self.engine} {self.installed()}", settings.is_strict, list(reasons))
        found.mark_missing({feature: reason for feature, reason in reasons.items() if reason})
        if not is_tested(self.installed(), self.tested):
            found.mark_unknown(found.engine, "a feature whose hooks have changed stays off")
        if not _torch_compat.is_known_release():
            what = f"torch {torch.__version__}"
            found.mark_unknown(what, "new ways to capture a graph go unseen")
        return found

    def install(self, settings: EngineSettings) -> FeatureSet:
        """Wrap the hook points, only once, since a process may start one engine after another."""
        if settings not in self._features:
            features = self.check(self.hook_points.values(), settings)
            for point in self.hook_points.values():
                if point.wrapper is not None:
                    features.wrap(point, point.wrapper)
            self._features[settings] = features
        return self._features[settings]

    def refuse_device(self, device_type: str, settings: EngineSettings) -> None:
        features = self.check([], settings)
        features.refuse_device(device_type)
        features.log(self.logger)


def is_tested(release: str, tested: Collection[str]) -> bool:
    return release.partition("+")[0] in tested  # a suffix such as +cu129 names only a build


def is_nvidia(device_type: str) -> bool:
    return device_type == "cuda" and torch.version.cuda is not None  # ROCm's are "cuda" too
