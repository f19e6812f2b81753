"""The ``graphlife`` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib import metadata

import torch

from graphlife.cli import demo, run
from graphlife.core.errors import GraphlifeError
from graphlife.resources.channel import MAX_RANKS


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "graphlife", description="CUDA graph capture as a transaction."
    )
    parser.add_argument("--version", action="version", version=_version())
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "discard, fail and commit captures of a small tensor-parallel decoder, then decode"
    options = commands.add_parser("demo", help=summary, description=summary)
    options.add_argument(
        "--ranks",
        type=int,
        default=2,
        choices=range(1, MAX_RANKS + 1),
        metavar="N",
        help=f"processes, 1 to {MAX_RANKS} (default: 2)",
    )
    options.add_argument(
        "--device", choices=("cpu", "cuda"), help="default: cuda if there is a GPU, else cpu"
    )
    summary = "run a Python script, and audit every CUDA graph that it captures"
    options = commands.add_parser("run", help=summary, description=summary)
    options.add_argument(
        "--strict", action="store_true", help="check before every replay, and refuse a bad one"
    )
    options.add_argument("script")
    options.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script")
    words = list(sys.argv[1:] if arguments is None else arguments)
    chosen = parser.parse_args(words)
    try:
        if chosen.command == "demo":
            device = chosen.device or ("cuda" if torch.cuda.device_count() else "cpu")
            return demo.run(chosen.ranks, device)
        start = words.index(chosen.script, 1)  # argparse would drop the script's own ``--``
        script = run.prepare(words[start:], strict=chosen.strict)
    except GraphlifeError as error:
        print(f"graphlife: {error.args[0]}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    script()
    return 0


def _version() -> str:
    try:
        return f"graphlife {metadata.version('graphlife')}"
    except metadata.PackageNotFoundError:
        return "graphlife, not installed"
