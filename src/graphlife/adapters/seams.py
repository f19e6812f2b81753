"""The places in an engine that an adapter relies on, and whether this release has them."""

import functools
import inspect
import logging
import pkgutil
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from graphlife.core import events
from graphlife.core.errors import GraphlifeError, summarize
from graphlife.core.identity import global_rank
from graphlife.devices.patches import Method


@attrs.frozen
class Seam:
    """A function or method, as ``package.module:Class.name``.

    Attributes:
        parameters: Those that it must begin with.
    """

    feature: str
    path: str
    parameters: str = "self"

    def find(self) -> Any:
        return pkgutil.resolve_name(self.path)

    def trouble(self) -> str | None:
        try:
            found = list(inspect.signature(self.find()).parameters)
        except Exception as error:  # noqa: BLE001 - importing an engine can raise anything
            return f"{self.path} is missing ({summarize(error)})"
        if found[: len(wanted := self.parameters.split())] != wanted:
            return f"{self.path} takes ({', '.join(found)}), not ({', '.join(wanted)})"
        return None

    def wrap(self, hook: Method) -> None:
        """From now on, call ``hook(original, ...)`` in its place, also where it was imported."""
        module, _, dotted = self.path.partition(":")
        within, _, name = dotted.rpartition(".")
        original = self.find()

        @functools.wraps(original)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            return hook(original, *args, **kwargs)

        if within:
            setattr(pkgutil.resolve_name(f"{module}:{within}"), name, hooked)
            return
        package = module.partition(".")[0]
        for other, importer in list(sys.modules.items()):
            if other.partition(".")[0] == package and vars(importer).get(name) is original:
                setattr(importer, name, hooked)


@attrs.frozen
class Survey:
    """``off`` gives the reason for each feature that was wanted, and cannot be had."""

    engine: str
    on: list[str]
    off: dict[str, str]

    def switch_off(self, feature: str, reason: str) -> None:
        self.on.remove(feature)
        self.off[feature] = reason

    def announce(self, logger: logging.Logger, details: Mapping[str, str]) -> None:
        """The one line that each rank writes."""
        on = ", ".join(f"{f} ({details[f]})" if f in details else f for f in self.on) or "nothing"
        off = "".join(f"; {feature} is off: {reason}" for feature, reason in self.off.items())
        events.info("adapter.hooked", engine=self.engine, on=self.on, off=self.off)
        level = logging.WARNING if off else logging.INFO
        logger.log(level, "graphlife on rank %d of %s: %s%s", global_rank(), self.engine, on, off)


def survey(engine: str, seams: Iterable[Seam], *, is_strict: bool) -> Survey:
    """A feature needs all of its seams."""
    features: dict[str, str | None] = {}
    for seam in seams:
        features[seam.feature] = features.get(seam.feature) or seam.trouble()
    off = {feature: trouble for feature, trouble in features.items() if trouble}
    if off and is_strict:
        listed = "".join(f"\n  - {feature}: {trouble}" for feature, trouble in off.items())
        raise GraphlifeError(
            f"{engine} lacks what graphlife hooks into. Use a tested release, or unset "
            f"GRAPHLIFE_STRICT to go on without these:{listed}"
        )
    return Survey(engine, [feature for feature in features if feature not in off], off)
