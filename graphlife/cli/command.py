"""Parses the command line, and runs a subcommand: a module with ``add_arguments`` and ``main``."""

import argparse
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from graphlife.core.versions import release_of

_COMMANDS = {
    "demo": "discard, fail and commit captures of a small tensor-parallel decoder, then decode",
    "doctor": "check this machine and its engines, and say how to mend what is wrong",
    "report": "read the logs of all ranks, and say who failed, on what, and what to do",
    "run": "run a script, module or command, and audit every CUDA graph that its processes capture",
    "bench": "time the collectives on this machine, and store which schedule suits each size",
}


def main(arguments: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(
        "graphlife", description="CUDA graph capture as a transaction."
    )
    release = release_of("graphlife") or "from source"
    parser.add_argument("--version", action="version", version=f"graphlife {release}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary)
        if argv[:1] == [name]:  # import only this one, so that a report loads no torch
            command = importlib.import_module(f"graphlife.cli.{name}")
            command.add_arguments(subparser)
            subparser.set_defaults(main=command.main, argv=argv)
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = int(args.main(args))
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        return 128 + signal.SIGPIPE
    return status
