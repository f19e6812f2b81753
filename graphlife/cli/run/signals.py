"""Runs a program as a child that gets each signal once, as if it had been started directly."""

import ctypes
import os
import signal
import subprocess
import sys

_FORWARDED = {signal.Signals[f"SIG{n}"] for n in ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2")}
_PR_SET_PDEATHSIG = 1
_WITNESS_SECONDS = 0.2


def run(command: list[str], env: dict[str, str]) -> int:
    """Return the program's status as a shell gives it.

    A signal does not tell whether it went to this process or to its whole group, as Ctrl-C does.
    So an idle witness in the group ends at any signal, and only one that it misses is passed on.
    """
    awaited = {*_FORWARDED, signal.SIGCHLD}
    mask, prctl = signal.pthread_sigmask(signal.SIG_BLOCK, awaited), ctypes.CDLL(None).prctl

    def end_with_this_process() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def prepare_program() -> None:
        end_with_this_process()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def new_witness() -> subprocess.Popen[bytes]:
        code = f"import signal; signal.sigwait({sorted(map(int, _FORWARDED))})"
        return subprocess.Popen([sys.executable, "-ISc", code], preexec_fn=end_with_this_process)

    witness = new_witness()
    program = subprocess.Popen(command, env=env, close_fds=False, preexec_fn=prepare_program)
    while (status := program.poll()) is None:
        if (received := signal.sigtimedwait(awaited, 1)) and received.si_signo in _FORWARDED:
            if went_to_group := _ends_soon(witness):
                witness = new_witness()
            if not went_to_group or os.getpgid(program.pid) != os.getpgrp():
                program.send_signal(received.si_signo)
    witness.kill()
    witness.wait(60)
    return status if status >= 0 else 128 - status


def _ends_soon(process: subprocess.Popen[bytes]) -> bool:
    try:
        process.wait(_WITNESS_SECONDS)
    except subprocess.TimeoutExpired:
        return False
    return True
