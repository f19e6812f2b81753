"""The places in an engine that an adapter relies on, and whether this release has them."""

import functools
import importlib
import inspect
import logging
import pkgutil
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import attrs
import torch
from packaging.version import Version

from graphlife.core import events
from graphlife.core.errors import GraphlifeError, summarize
from graphlife.core.identity import global_rank
from graphlife.engine.features import ALL_REDUCE, CAPTURE, DCP, NEED_CAPTURE
from graphlife.engine.settings import Settings
from graphlife.nccl import groups

Hook = Callable[..., Any]

_wrappers: set[object] = set()

_KNOWN_TORCH = (2, 11), (2, 16)
"""The oldest and the newest."""


def parameters_of(path: str) -> list[str] | None:
    """The parameters of ``package.module:Class.name``, or ``None`` if there is no such thing.

    It raises if the module is there and cannot be imported.
    """
    module, _, dotted = path.partition(":")
    try:
        found: Any = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if f"{module}.".startswith(f"{error.name}."):
            return None
        raise
    for name in dotted.split("."):
        if (found := getattr(found, name, None)) is None:
            return None
    return list(inspect.signature(found).parameters)


@attrs.frozen
class Seam:
    """A function or method, as ``package.module:Class.name``.

    Attributes:
        parameters: Those that it must begin with.
        elsewhere: Where other releases keep it. The first place that exists counts.
        is_optional: Whether a release without it has nothing there to hook.
    """

    feature: str
    path: str
    parameters: str = "self"
    elsewhere: tuple[str, ...] = ()
    is_optional: bool = False

    @property
    def places(self) -> tuple[str, ...]:
        return self.path, *self.elsewhere

    def place(self) -> str | None:
        """Where this release has it."""
        return next((path for path in self.places if parameters_of(path) is not None), None)

    def find(self) -> Any:
        return pkgutil.resolve_name(self.place() or self.path)

    def takes(self, parameter: str) -> bool:
        return parameter in (parameters_of(self.place() or self.path) or ())

    def trouble(self) -> str | None:
        try:
            place = self.place()
        except Exception as error:  # noqa: BLE001 - importing an engine can raise anything
            return f"{self.path} cannot be imported ({summarize(error)})"
        if place is None:
            return None if self.is_optional else f"{self.path} is missing"
        found, wanted = parameters_of(place) or [], self.parameters.split()
        if found[: len(wanted)] != wanted:
            return f"{place} takes ({', '.join(found)}), not ({', '.join(wanted)})"
        return None

    def is_needed(self) -> bool:
        """False for an optional seam that this release does not have."""
        return bool(self.trouble() or self.place())

    def is_hooked(self) -> bool:
        """Whether our wrapper is in place, perhaps below those of other plugins."""
        return inspect.unwrap(self.find(), stop=_wrappers.__contains__) in _wrappers

    def wrap(self, hook: Hook) -> None:
        """From now on, call ``hook(original, ...)`` in its place, also where it was imported."""
        module, _, dotted = (self.place() or self.path).partition(":")
        within, _, name = dotted.rpartition(".")
        original = self.find()

        @functools.wraps(original)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            return hook(original, *args, **kwargs)

        _wrappers.add(hooked)
        if within:
            setattr(pkgutil.resolve_name(f"{module}:{within}"), name, hooked)
            return
        package = module.partition(".")[0]
        for other, importer in list(sys.modules.items()):
            if other.partition(".")[0] == package and vars(importer).get(name) is original:
                setattr(importer, name, hooked)


@attrs.frozen
class Survey:
    """Which features an engine gets.

    Attributes:
        off: The reason for each that was wanted, and cannot be had.
        details: What the line at boot says of one that is on.
        unknown: The releases, devices and back ends that graphlife does not know, each with what
            follows from that.
    """

    engine: str
    is_strict: bool
    on: list[str]
    off: dict[str, str] = attrs.Factory(dict)
    details: dict[str, str] = attrs.Factory(dict)
    unknown: dict[str, str] = attrs.Factory(dict)
    _hooked: list[Seam] = attrs.Factory(list)

    def switch_off(self, feature: str, reason: str) -> None:
        if feature not in self.on:
            return
        self.on.remove(feature)
        self.off[feature] = reason
        for needy in NEED_CAPTURE if feature == CAPTURE else ():
            self.switch_off(needy, f"it needs {CAPTURE}")

    def lacks(self, troubles: Mapping[str, str]) -> None:
        """Switch these features off; or in strict mode, stop the boot."""
        if troubles and self.is_strict:
            listed = "".join(f"\n  - {feature}: {why}" for feature, why in troubles.items())
            raise GraphlifeError(
                f"{self.engine} lacks what graphlife hooks into. Use a tested release, or unset "
                f"GRAPHLIFE_STRICT to go on without these:{listed}"
            )
        for feature in sorted(troubles, key=CAPTURE.__eq__):  # last, so each keeps its own reason
            self.switch_off(feature, troubles[feature])

    def does_not_know(self, what: str, consequence: str) -> None:
        """Name it in the line at boot; or in strict mode, stop the boot."""
        if self.is_strict:
            raise GraphlifeError(
                f"graphlife does not know {what}, so {consequence}. Use a set-up that it supports, "
                "or unset GRAPHLIFE_STRICT to go on."
            )
        self.unknown[what] = consequence

    def refuse_device(self, device_type: object) -> None:
        """Switch everything off."""
        rocm = " of ROCm" if torch.version.hip else ""
        self.does_not_know(f"the device {device_type!r}{rocm}", "every feature stays off")
        self.on.clear()

    def check_backends(self) -> None:
        """Call it once the engine has made its process groups."""
        for name in groups.unknown_backends():
            what = f"the process-group back end {name!r}"
            self.does_not_know(what, groups.OFF_FOR_UNKNOWN_BACKENDS)

    def hook(self, seams: Mapping[str, Seam], hooks: Mapping[str, Hook]) -> None:
        """Wrap those of the features that are on, each with the hook of its name."""
        for name, seam in seams.items():
            if seam.feature in self.on and name in hooks and seam.is_needed():
                seam.wrap(self._while_on(seam.feature, hooks[name]))
                self._hooked.append(seam)

    def confirm(self) -> None:
        """Other plugins, and the code of a model, can replace what was hooked."""
        lost = (seam for seam in self._hooked if not seam.is_hooked())
        self.lacks({seam.feature: f"other code has replaced {seam.path}" for seam in lost})

    def note_registration(self, is_on: bool) -> None:
        self.details[CAPTURE] = f"NCCL graph registration {'on' if is_on else 'off'}"

    def announce(self, logger: logging.Logger) -> None:
        """The one line that each rank writes."""
        details = self.details
        on = ", ".join(f"{f} ({details[f]})" if f in details else f for f in self.on) or "nothing"
        off = "".join(f"; {feature} is off: {reason}" for feature, reason in self.off.items())
        off += "".join(f"; {what} is unknown, so {then}" for what, then in self.unknown.items())
        fields = {"on": self.on, "off": self.off, "unknown": self.unknown}
        events.info("adapter.hooked", engine=self.engine, **fields)
        level = logging.WARNING if off else logging.INFO
        logger.log(level, "graphlife on rank %d of %s: %s%s", global_rank(), self.engine, on, off)

    def copy(self) -> "Survey":
        """For one of several engines in a process."""
        return Survey(
            self.engine, self.is_strict, [*self.on], {**self.off}, unknown={**self.unknown}
        )

    def _while_on(self, feature: str, hook: Hook) -> Hook:
        def gated(original: Hook, *args: Any, **kwargs: Any) -> Any:
            if feature in self.on:
                return hook(original, *args, **kwargs)
            return original(*args, **kwargs)

        return gated


def is_tested(release: str, tested: Collection[str]) -> bool:
    """A local suffix, such as ``+cu129``, names only a build."""
    return release.partition("+")[0] in tested


def survey(
    engine: str, release: str, tested: Collection[str], seams: Iterable[Seam], settings: Settings
) -> Survey:
    """A feature needs all of its seams. Those of one that is not wanted are left alone."""
    is_wanted = {ALL_REDUCE: settings.all_reduce, DCP: settings.dcp}
    troubles: dict[str, str | None] = {}
    for seam in seams:
        if is_wanted.get(seam.feature, True) and seam.is_needed():
            troubles[seam.feature] = troubles.get(seam.feature) or seam.trouble()
    found = Survey(f"{engine} {release}", settings.is_strict, list(troubles))
    found.lacks({feature: trouble for feature, trouble in troubles.items() if trouble})
    if not is_tested(release, tested):
        found.does_not_know(found.engine, "a feature whose hooks have changed stays off")
    oldest, newest = _KNOWN_TORCH
    if not oldest <= Version(torch.__version__).release[:2] <= newest:
        found.does_not_know(f"torch {torch.__version__}", "new ways to capture a graph go unseen")
    return found
