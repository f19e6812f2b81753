"""``graphlife doctor``: checks this machine and its engines, and says how to fix them."""

import argparse
import contextlib
import functools
import json
import logging
import os
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.text import Text

from graphlife.cli import common
from graphlife.cli.doctor import configuration, engines, machine, selftest
from graphlife.cli.doctor.check import Check, failed
from graphlife.core.errors import summarize
from graphlife.core.events import configure_logging
from graphlife.report.fmt import printable

FORMAT_VERSION = 1

_STYLES = {"ok": "green", "warning": "yellow", "FAILED": "bold red"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 1 if a check has failed, else 0."
    common.add_rank_arguments(parser, 2, "one for each visible GPU")
    parser.add_argument("--json", action="store_true", help="print it for a script or a bug report")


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
    console, found = Console(highlight=False, soft_wrap=True, quiet=args.json), []
    for title, section in sections.items():
        console.print(Text(title, "bold"))
        with _output_on_standard_error():
            checks = [*_checks(section)]
        for check in checks:
            found.append({"section": title, **check._asdict(), "status": check.status.lower()})
            mark = f"  {check.status:9}", _STYLES[check.status]
            console.print(Text.assemble(mark, printable(check.text)))
            if check.remedy:
                console.print(Text(f"{'':11}{printable(check.remedy)}"))
    is_ok = all(check["status"] != "failed" for check in found)
    if args.json:
        report = {"graphlife_doctor": FORMAT_VERSION, "ok": is_ok, "checks": found}
        print(json.dumps(report, indent=1))
    return 0 if is_ok else 1


@contextlib.contextmanager
def _output_on_standard_error() -> Iterator[None]:
    """Keep out of the report whatever libraries and ranks print, as with ``NCCL_DEBUG=INFO``."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _checks(section: Callable[[], Iterator[Check]]) -> Iterator[Check]:
    try:
        yield from section()
    except Exception as error:  # noqa: BLE001 - a broken machine is what the doctor is for
        yield failed(summarize(error), "Mend that, and run graphlife doctor again for the rest.")
