"""The ``graphlife`` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib import metadata

import torch

from graphlife.cli import bench, demo, run
from graphlife.core.device import TRANSPORTS
from graphlife.core.errors import GraphlifeError
from graphlife.resources.channel import MAX_RANKS


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    chosen = _parser().parse_args(words)
    try:
        if chosen.command != "run":
            gpus = torch.cuda.device_count()
            device = chosen.device or ("cuda" if gpus else "cpu")
            if chosen.command == "demo":
                return demo.run(chosen.ranks or 2, device)
            ranks = chosen.ranks or max(2, min(gpus if device == "cuda" else 0, MAX_RANKS))
            return bench.run(ranks, device, chosen.transport)
        start = words.index(chosen.script, 1)  # argparse would drop the script's own ``--``
        script = run.prepare(words[start:], strict=chosen.strict)
    except GraphlifeError as error:
        print(f"graphlife: {error.args[0]}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    script()
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "graphlife", description="CUDA graph capture as a transaction."
    )
    parser.add_argument("--version", action="version", version=_version())
    commands = parser.add_subparsers(dest="command", required=True)

    summary = "discard, fail and commit captures of a small tensor-parallel decoder, then decode"
    _add_ranks(commands.add_parser("demo", help=summary, description=summary), 1, "2")

    summary = "time the collectives on this machine, and store which schedule suits each size"
    options = commands.add_parser("bench", help=summary, description=summary)
    _add_ranks(options, 2, "one for each visible GPU")
    options.add_argument(
        "--transport", choices=("auto", *TRANSPORTS), default="auto", help="default: auto"
    )

    summary = "run a Python script, and audit every CUDA graph that it captures"
    options = commands.add_parser("run", help=summary, description=summary)
    options.add_argument(
        "--strict", action="store_true", help="check before every replay, and refuse a bad one"
    )
    options.add_argument("script")
    options.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script")
    return parser


def _add_ranks(options: argparse.ArgumentParser, least: int, default: str) -> None:
    options.add_argument(
        "--ranks",
        type=int,
        choices=range(least, MAX_RANKS + 1),
        metavar="N",
        help=f"processes, {least} to {MAX_RANKS} (default: {default})",
    )
    options.add_argument(
        "--device", choices=("cpu", "cuda"), help="default: cuda if there is a GPU, else cpu"
    )


def _version() -> str:
    try:
        return f"graphlife {metadata.version('graphlife')}"
    except metadata.PackageNotFoundError:
        return "graphlife, not installed"
