"""``graphlife doctor``: what this machine offers, what it lacks, and how to mend that."""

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


def describe(options: argparse.ArgumentParser) -> None:
    options.epilog = "Exit status: 1 if a check has failed, else 0."
    common.add_ranks(options, 2, "one for each visible GPU")


def main(chosen: argparse.Namespace) -> int:
    configure_logging(None)  # or the last run in the user's log folder would be ours
    logging.getLogger("graphlife").addHandler(logging.NullHandler())
    device = common.device_of(chosen)
    ranks = chosen.ranks or common.one_rank_for_each_gpu(device)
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
