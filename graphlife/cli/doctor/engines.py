"""Checks that each installed engine loads the plugin, and has the adapter's hook points."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from graphlife.cli.doctor.check import Check, failed, ok, warning
from graphlife.core.versions import release_of
from graphlife.engine.adapter import is_tested

_ENGINES = {"vllm": "vLLM", "sglang": "SGLang", "b12x": "b12x"}
_PLUGINS = {
    "vllm": ("vllm.general_plugins", "VLLM_PLUGINS"),
    "sglang": ("sglang.srt.plugins", "SGLANG_PLUGINS"),
}
_IMPORT_TIMEOUT = 300


def installed() -> Iterator[Check]:
    for package, name in _ENGINES.items():
        if release_of(package) is None and not (package == "b12x" and find_spec(package)):
            yield ok(f"{name} is not installed")
        else:
            yield from _check_plugin(package)
            yield from _check_in_subprocess(package)


def hook_points(package: str) -> Iterator[Check]:
    """Import the engine, and count the hook points that it has."""
    releases = metadata.entry_points(group="graphlife.adapters")[package].load()
    release = releases.installed()
    is_known = is_tested(release, releases.TESTED + getattr(releases, "TESTED_COPIES", ()))
    engine = f"{_ENGINES[package]} {release}{'' if is_known else ', which is untested'}"
    points = [point for point in releases.ALL_HOOK_POINTS if point.is_needed()]
    missing = [(point.feature, reason) for point in points if (reason := point.missing_reason())]
    text = f"{engine}: {len(points) - len(missing)} of {len(points)} hook points found"
    tested = f"{releases.TESTED[0]} or {releases.TESTED[-1]}"
    if not missing:
        remedy = f"If it fails, install {_ENGINES[package]} {tested}."
        yield ok(text) if is_known else warning(text, remedy)
        return
    yield warning(text, f"Mend what does not import, or install {_ENGINES[package]} {tested}.")
    for feature, reason in dict(missing).items():
        yield warning(f"{feature} would be off: {reason}", "")


def _check_plugin(package: str) -> Iterator[Check]:
    if package not in _PLUGINS:
        return
    (group, variable), name = _PLUGINS[package], _ENGINES[package]
    if not metadata.entry_points(group=group, name="graphlife"):
        yield failed(f"{name} cannot find the plugin", "Install graphlife beside it, with pip.")
    allowed = os.environ.get(variable)
    if package == "sglang":  # which overlooks spaces, and takes an empty list for none
        allowed = allowed.replace(" ", "") if allowed else None
    if allowed is not None and "graphlife" not in allowed.split(","):
        yield failed(f"{variable}={allowed} keeps the plugin out", "Add graphlife to that list.")


def _check_in_subprocess(package: str) -> Iterator[Check]:
    """Run `hook_points` in another process, since an import of an engine can crash or hang."""
    failure = f"{_ENGINES[package]} cannot be imported"
    remedy = f"Try `python -c 'import {package}'`, and mend that installation."
    with tempfile.TemporaryDirectory() as folder, Path(folder, "output").open("w+b") as output:
        answer = Path(folder, "answer")
        program = f"from {__name__} import _answer; _answer({package!r}, {str(answer)!r})"
        try:
            done = subprocess.run(
                [sys.executable, "-P", "-c", program],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                timeout=_IMPORT_TIMEOUT,
            )
        except subprocess.TimeoutExpired:
            yield failed(f"{failure} within {_IMPORT_TIMEOUT} s", remedy)
            return
        if answer.exists():
            yield from (Check(*check) for check in json.loads(answer.read_text()))
            return
        output.seek(0)
        last = output.read().decode(errors="replace").strip().rpartition("\n")[2]
        yield failed(f"{failure} (exit status {done.returncode}): {last}", remedy)


def _answer(package: str, path: str) -> None:
    Path(path).write_text(json.dumps([*hook_points(package)]))
