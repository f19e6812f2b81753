"""``graphlife doctor``: checks this machine and its engines, and says how to fix them."""

import argparse
import functools
import logging
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.text import Text

from graphlife.cli import common
from graphlife.cli.doctor import configuration, engines, machine, selftest
from graphlife.cli.doctor.check import Check, failed
from graphlife.core.errors import summarize
from graphlife.core.events import configure_logging
from graphlife.report.fmt import printable

_STYLES = {"ok": "green", "warning": "yellow", "FAILED": "bold red"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 1 if a check has failed, else 0."
    common.add_rank_arguments(parser, 2, "one for each visible GPU")


def main(args: argparse.Namespace) -> int:
    configure_logging(None)  # keep our own events out of the user's log folder
    logging.getLogger("graphlife").addHandler(logging.NullHandler())
    device = common.device_of(args)
    ranks = args.ranks or common.one_rank_for_each_gpu(device)
    sections: dict[str, Callable[[], Iterator[Check]]] = {
        "Versions": machine.versions,
        "GPUs": machine.gpus,
        "Allocator": configuration.allocator,
        "NCCL's graph registration": configuration.registration,
        "Settings": configuration.settings,
        "Engines": engines.installed,
        "Self-test": functools.partial(selftest.run, ranks, device),
    }
    console, failures = Console(highlight=False, soft_wrap=True), 0
    for title, section in sections.items():
        console.print(Text(title, "bold"))
        for check in _checks(section):
            failures += check.status == "FAILED"
            mark = f"  {check.status:9}", _STYLES[check.status]
            console.print(Text.assemble(mark, printable(check.text)))
            if check.remedy:
                console.print(Text(f"{'':11}{printable(check.remedy)}"))
    return 1 if failures else 0


def _checks(section: Callable[[], Iterator[Check]]) -> Iterator[Check]:
    try:
        yield from section()
    except Exception as error:  # noqa: BLE001 - a broken machine is what the doctor is for
        yield failed(summarize(error), "Mend that, and run graphlife doctor again for the rest.")
