"""``graphlife run``: an unmodified script, under `graphlife.watch`."""

import runpy
import sys
from pathlib import Path

from graphlife.audit.watch import watch
from graphlife.core.errors import UsageError

_script_globals: list[object] = []
"""Kept to the end, as Python keeps a script's, so that the summary sees the graphs in them."""


def prepare(script: str, arguments: list[str], *, strict: bool) -> None:
    if not Path(script).is_file():
        raise UsageError(f"there is no file {script!r}. Pass the path of a Python script.")
    sys.argv = [script, *arguments]
    sys.path.insert(0, str(Path(script).resolve().parent))
    watch(strict=strict)


def run(script: str) -> None:
    """The script's own exception or exit passes through. The watch reports at exit."""
    try:
        _script_globals.append(runpy.run_path(script, run_name="__main__"))
    except BaseException as error:
        _script_globals.append(error.__traceback__)
        raise
