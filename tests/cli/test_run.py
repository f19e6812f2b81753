"""``graphlife run``: how it starts a program, and that it watches the program's children."""

import os
import re
import signal
import subprocess
import sys
import textwrap

import pytest

from tests.support.helpers import python, wait_for
from tests.test_watch import run_script

RUN = "-m", "graphlife", "run"

FAMILY = """
import contextlib, multiprocessing, os, signal, subprocess, sys

def work(device, fault):
    import torch

    global x, graph
    x = torch.ones(256, device=device)
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            x.add_(1)
    else:  # the CPU has no graphs but a session's
        from graphlife import CaptureSession

        global boot
        with CaptureSession("boot", device="cpu") as boot, boot.capture("step") as graph:
            x.add_(1)
    graph.replay()
    if fault != "none":
        x.resize_(4096)
    if fault == "replayed, and killed":
        with contextlib.suppress(RuntimeError):
            graph.replay()
        os.kill(os.getpid(), signal.SIGKILL)

if __name__ == "__main__":
    how, *arguments = sys.argv[1:]
    if how == "itself":
        work(*arguments)
    elif how == "subprocess":
        subprocess.run([sys.executable, __file__, "itself", *arguments])
    else:
        if how == "fork, after torch":
            import torch
        child = multiprocessing.get_context(how.split(",")[0]).Process(target=work, args=arguments)
        child.start()
        child.join()
        print(child.exitcode)
"""


@pytest.mark.parametrize(
    ("how", "fault"),
    [
        *(("spawn", fault) for fault in ("none", "resized", "replayed, and killed")),
        *((how, "resized") for how in ("fork", "fork, after torch", "forkserver", "subprocess")),
    ],
)
def test_a_dangling_pointer_in_a_child_is_found(device, tmp_path, how, fault):
    """The parent ignores how its child ends."""
    done = run_script(tmp_path, FAMILY, *RUN, after=[how, device, fault])
    is_faulty, is_killed = fault != "none", "killed" in fault
    assert done.returncode == 3 * is_faulty, done.stderr
    assert f"graphs: 1, processes with a fault: {int(is_faulty)}" in done.stderr
    assert bool(re.search(r"FAULT in process \d+, moved: graph ", done.stderr)) == is_faulty
    assert done.stderr.count("graphlife audit of rank 0. graphs: 1") == (not is_killed)
    assert done.stdout == ("" if how == "subprocess" else "-9\n" if is_killed else "0\n")


@pytest.mark.parametrize("way", ["a module", "an installed command", "a shell script"])
def test_modules_and_commands_are_watched(tmp_path, way):
    (tmp_path / "family.py").write_text(FAMILY)
    (tmp_path / "launch").write_text(f'#!/bin/sh\n"{sys.executable}" family.py "$@"; exit 0')
    (tmp_path / "launch").chmod(0o755)
    torchrun = ["torchrun", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    words = {
        "a module": ["-m", "family"],
        "an installed command": [*torchrun, "--local-addr=127.0.0.1", "family.py"],
        "a shell script": ["launch"],
    }[way]
    done = python(*RUN, *words, "itself", "cpu", "resized", cwd=tmp_path, status=3, timeout=300)
    assert "moved: graph 'step' of 'boot' points at 'x'" in done.stderr


def test_a_script_runs_as_it_would_alone(tmp_path):
    (tmp_path / "neighbour.py").write_text("word = 'next door'")
    program = """
        import atexit, pickle, sys, torch, neighbour
        class State: pass
        atexit.register(lambda: print(type(pickle.loads(pickle.dumps(State())))))
        print(__name__, __file__, sys.argv[1:], neighbour.word, torch.cuda.is_initialized())
        sys.exit(5)
    """
    after = ["--", "--strict", "-h"]
    done = run_script(tmp_path, program, *RUN, after=after)
    assert done.stdout == run_script(tmp_path, program, after=after).stdout
    assert f"{after} next door False\n<class '__main__.State'>" in done.stdout
    assert done.returncode == 5 and "graphs: 0" in done.stderr


def test_a_missing_script_is_named(tmp_path):
    done = python(*RUN, tmp_path / "absent.py", status=1, timeout=300)
    assert "absent.py" in done.stderr and "audit" not in done.stderr


def test_the_programs_own_start_is_kept(tmp_path):
    """It has its options and its ``sitecustomize``, and sets a variable before torch reads it."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("word = 'ours'")
    program = """
        import os, sitecustomize, sys
        print(sitecustomize.word, __debug__, "torch" in sys.modules)
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
        from graphlife.core.errors import UsageError  # which is the first to import torch
        import torch
        print(torch.get_num_threads())
    """
    (script := tmp_path / "script").write_text(textwrap.dedent(program))
    search = f"{tmp_path / 'site'}:{os.environ.get('PYTHONPATH', '')}"
    done = python("-O", "-um", *RUN[1:], script, env={"PYTHONPATH": search, "OMP_NUM_THREADS": "2"})
    assert done.stdout == "ours False False\n1\n" and "watched: 1," in done.stderr


def test_a_run_that_audits_nothing_says_so():
    done = python(*RUN, sys.executable, "-I", "-c", "raise SystemExit(4)", status=4)
    assert "Nothing was audited" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_reaches_the_program(tmp_path, number):
    program = """
        import pathlib, signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        pathlib.Path("ready").touch()
        time.sleep(120)
    """
    (tmp_path / "server.py").write_text(textwrap.dedent(program))
    with subprocess.Popen(
        [sys.executable, *RUN, "server.py"], cwd=tmp_path, stdout=subprocess.PIPE
    ) as command:
        wait_for(tmp_path / "ready")
        command.send_signal(number)
        command.communicate(timeout=60)  # the pipe closes only once the program has ended too
    assert command.returncode == {"SIGTERM": 7, "SIGHUP": 129, "SIGKILL": -9}[number.name]


def test_each_signal_arrives_once_whether_it_is_sent_to_the_group_or_not(tmp_path):
    program = """
        import signal
        numbers = signal.SIGTERM, signal.SIGINT
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        print("ready", flush=True)
        for _ in range(3):
            first = signal.sigtimedwait(numbers, 60).si_signo
            print(first, signal.sigtimedwait(numbers, 1), flush=True)
    """
    (script := tmp_path / "server.py").write_text(textwrap.dedent(program))
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, *RUN, script], **options) as command:
        assert command.stdout.readline() == "ready\n"
        for send, number in ((os.killpg, 15), (os.kill, 2), (os.killpg, 2)):
            send(command.pid, number)
            assert command.stdout.readline() == f"{number} None\n"
