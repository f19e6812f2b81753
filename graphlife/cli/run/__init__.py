"""``graphlife run``: starts an unmodified program, and has the audit watch all its processes."""

import argparse
import contextlib
import os
import re
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

from graphlife.cli.run import journal, signals
from graphlife.report.fmt import printable

FAULT_STATUS = 3  # as for `watch`, whose module would import torch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"Exit status: {FAULT_STATUS} after a proven fault, else the program's."
    add = parser.add_argument
    add("--strict", action="store_true", help="check a graph's memory before every replay")
    add("-m", dest="is_module", action="store_true", help="the program is a module, as for python")
    add("program", help="a Python script, or a command such as vllm")
    add("arguments", nargs=argparse.REMAINDER, help="passed to the program")


def main(args: argparse.Namespace) -> int:
    program, *arguments = args.argv[args.argv.index(args.program, 1) :]  # argparse drops a ``--``
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        search = filter(None, (str(Path(__file__).with_name("startup")), os.getenv("PYTHONPATH")))
        env = {**os.environ, journal.VARIABLE: folder, "PYTHONPATH": os.pathsep.join(search)}
        if args.strict:
            Path(folder, journal.STRICT).touch()
        try:
            status = signals.run([*_command(program, args.is_module), *arguments], env)
        except OSError as error:
            remedy = "Pass a Python script, an installed command, or -m and a module."
            _say(f"graphlife: cannot run {program!r}: {error.strerror}. {remedy}")
            return 1
        processes = journal.read(Path(folder))
    faults = {pid: each.fault for pid, each in processes.items() if each.fault}
    graphs = sum(each.graphs for each in processes.values())
    _say(
        f"graphlife audit of all processes. watched: {len(processes)}, graphs: {graphs}, "
        f"processes with a fault: {len(faults)}"
    )
    for pid, fault in faults.items():
        _say(f"  FAULT in process {pid}, {fault}")
    if not processes:
        _say("  Nothing was audited: no process imported torch, or PYTHONPATH did not reach it.")
    return FAULT_STATUS if faults else status


def _command(program: str, is_module: bool) -> list[str]:
    python = [sys.executable, *_interpreter_options()]
    if is_module:
        return [*python, "-m", program]
    if (path := Path(program)).is_file():
        is_script = path.suffix == ".py" or not os.access(path, os.X_OK)
        return [*python, program] if is_script else [str(path.absolute())]
    return [shutil.which(program, path=sysconfig.get_path("scripts")) or program]


def _interpreter_options() -> list[str]:
    """Return this interpreter's, such as torchrun's ``-u``, but none that ignores PYTHONPATH."""
    options = (re.sub(r"^(-[a-z]*)m$", r"\1", each) for each in sys.orig_argv[1 : -len(sys.argv)])
    return [each for each in options if each not in ("-", "-E", "-I")]


def _say(line: str) -> None:
    with contextlib.suppress(OSError):  # the terminal has hung up, and the status still counts
        print(printable(line), file=sys.stderr)
