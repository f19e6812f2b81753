"""Options and error handling for the subcommands that need torch."""

import argparse
import functools
import sys
from collections.abc import Callable

import torch

from graphlife.comm.channel import MAX_RANKS
from graphlife.core.errors import GraphlifeError

_Main = Callable[[argparse.Namespace], int]


def add_rank_arguments(parser: argparse.ArgumentParser, least: int, default: str) -> None:
    parser.add_argument(
        "--ranks",
        type=int,
        choices=range(least, MAX_RANKS + 1),
        metavar="N",
        help=f"processes, {least} to {MAX_RANKS} (default: {default})",
    )
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), help="default: cuda if there is a GPU, else cpu"
    )


def device_of(args: argparse.Namespace) -> str:
    return str(args.device or ("cuda" if torch.cuda.device_count() else "cpu"))


def one_rank_for_each_gpu(device: str) -> int:
    return max(2, min(torch.cuda.device_count() if device == "cuda" else 0, MAX_RANKS))


def print_error(error: GraphlifeError) -> int:
    print(f"graphlife: {error.args[0]}", file=sys.stderr)
    return 1


def without_traceback(main: _Main) -> _Main:
    @functools.wraps(main)
    def guarded(args: argparse.Namespace) -> int:
        try:
            return main(args)
        except GraphlifeError as error:
            return print_error(error)

    return guarded
