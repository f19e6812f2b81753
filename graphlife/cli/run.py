"""``graphlife run``: an unmodified script, under `graphlife.watch`."""

import argparse
import sys
import types
from pathlib import Path

import graphlife
from graphlife.cli.common import complain
from graphlife.core.errors import GraphlifeError, UsageError


def describe(options: argparse.ArgumentParser) -> None:
    options.add_argument(
        "--strict", action="store_true", help="check before every replay, and refuse a bad one"
    )
    options.add_argument("script")
    options.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script")


def main(chosen: argparse.Namespace) -> int:
    """The script's exception or exit is its own.

    ``runpy`` would take ``__main__`` away again while threads and exit handlers still need it.
    """
    path = Path(chosen.script).absolute()
    try:
        source = path.read_bytes()
        graphlife.watch(strict=chosen.strict)  # all of it loads, so its exit handler comes last
    except OSError as error:
        return complain(
            UsageError(f"cannot read {chosen.script!r} ({error}). Pass a Python script.")
        )
    except GraphlifeError as error:
        return complain(error)
    sys.argv = chosen.words[chosen.words.index(chosen.script, 1) :]  # argparse would drop a ``--``
    if not sys.flags.safe_path:
        sys.path[0] = str(path.resolve().parent)
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = str(path)
    exec(compile(source, path, "exec"), vars(module))
    return 0
