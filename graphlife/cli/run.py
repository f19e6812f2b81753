"""``graphlife run``: runs an unmodified script under `graphlife.watch`."""

import argparse
import sys
import types
from pathlib import Path

import graphlife
from graphlife.cli.common import print_error
from graphlife.core.errors import GraphlifeError, UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--strict", action="store_true", help="check before every replay, and refuse a bad one"
    )
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script")


def main(args: argparse.Namespace) -> int:
    """Run the script as ``__main__``, and let its exception or exit pass through.

    ``runpy`` would take ``__main__`` away again while threads and exit handlers still need it.
    """
    path = Path(args.script).absolute()
    try:
        source = path.read_bytes()
        graphlife.watch(strict=args.strict)  # loads graphlife first, so its atexit runs last
    except OSError as error:
        message = f"cannot read {args.script!r} ({error}). Pass a Python script."
        return print_error(UsageError(message))
    except GraphlifeError as error:
        return print_error(error)
    sys.argv = args.argv[args.argv.index(args.script, 1) :]  # argparse would drop a ``--``
    if not sys.flags.safe_path:
        sys.path[0] = str(path.resolve().parent)
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = str(path)
    exec(compile(source, path, "exec"), vars(module))
    return 0
