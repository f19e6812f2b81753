"""A session leaves a program's signal handlers and its other threads' random numbers alone."""

import concurrent.futures
import contextlib
import ctypes
import faulthandler
import os
import signal
import threading

import pytest
import torch

from tests.support.helpers import session


def action(number):
    """What the kernel knows: the native handler, the first word of its mask, and its flags."""
    words = (ctypes.c_uint64 * 32)()
    assert ctypes.CDLL(None).sigaction(number, None, words) == 0
    return words[0], words[1], words[17] & 0xFFFFFFFF


@pytest.mark.cpu
def test_signal_handlers_are_untouched(run, tmp_path):
    @run()
    def _(me):
        calls, dumps = [], (tmp_path / "dumps").open("w")
        numbers = signal.SIGINT, signal.SIGTERM, signal.SIGUSR2
        wakeups, wakeup = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(wakeup)

        def handler(number, frame):
            calls.append(number)

        def check(times):
            assert [*map(action, numbers)] == before
            assert all(signal.getsignal(number) == handler for number in numbers)
            signal.raise_signal(signal.SIGUSR2)
            assert (len(calls), os.read(wakeups, 8)) == (times, bytes([signal.SIGUSR2]))
            assert (tmp_path / "dumps").read_text().count("Current thread") == times

        for number in numbers:
            signal.signal(number, handler)
        signal.siginterrupt(signal.SIGTERM, False)
        faulthandler.register(signal.SIGUSR2, dumps, chain=True)
        before = [*map(action, numbers)]
        with session(me) as boot:
            check(1)
        check(2)
        boot.close()
        check(3)
        assert all(signal.getsignal(number) is handler for number in numbers)

        with session(me, disposable=True):
            faulthandler.register(signal.SIGTERM, dumps, chain=True)
            before = [*map(action, numbers)]
        check(4)


@contextlib.contextmanager
def undone(me, how):
    with contextlib.suppress(KeyError), session(me, disposable=how == "disposable") as boot:
        mark = boot.checkpoint()
        with boot.capture("step") if how == "capture" else contextlib.nullcontext():
            torch.rand(3, device=me.device)
            yield
        if how == "checkpoint":
            boot.rollback(mark)
        if how == "error":
            raise KeyError
    boot.close()


def test_another_threads_random_numbers_are_not_repeated(run, device):
    @run()
    def _(me):
        def draw():
            drawn.extend(torch.rand(2, dtype=torch.float64, device=me.device).tolist())

        def in_new_thread():
            (thread := threading.Thread(target=draw)).start()
            thread.join(60)

        # torch itself refuses to draw on a GPU beside a capture.
        ways = ["disposable", "checkpoint", "error", *["capture"] * (device == "cpu")]
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            for elsewhere in (in_new_thread, lambda: pool.submit(draw).result(60)):
                for how in ways:
                    drawn = []
                    elsewhere()
                    with undone(me, how):
                        elsewhere()
                    torch.rand(3, device=me.device)  # as in the block, so a rewind would show
                    elsewhere()
                    assert len(set(drawn)) == len(drawn) == 6, how


def test_an_idle_thread_does_not_keep_the_generators_from_being_rewound(run):
    @run(2)
    def _(me):
        for how in ("disposable", "checkpoint", "error"):
            torch.manual_seed(1)
            expected = torch.rand(4, device=me.device)
            torch.manual_seed(1)
            assert threading.active_count() > 1
            with undone(me, how):
                pass
            assert torch.equal(torch.rand(4, device=me.device), expected), how


@pytest.mark.parametrize("how", ["disposable", "checkpoint", "error"])
def test_ranks_that_drew_alike_still_do_after_a_rollback(run, how):
    @run(2)
    def drawn(me):
        torch.manual_seed(1)
        with undone(me, how):
            if me.rank == 0:
                (thread := threading.Thread(target=int)).start()
                thread.join(60)
        return torch.rand(4, device=me.device).tolist()

    assert drawn[0] == drawn[1]


@pytest.mark.cpu
def test_a_cpu_capture_never_moves_a_generator(run):
    @run()
    def _(me):
        @torch.library.custom_op("tests::noisy", mutates_args=())
        def noisy(x: torch.Tensor) -> torch.Tensor:
            return x + torch.rand_like(x)

        x, own = torch.full((8,), 0.5), torch.Generator().manual_seed(2)

        def work():
            draws = [torch.randn(8), torch.randperm(8), torch.bernoulli(x), torch.poisson(x)]
            draws += [torch.rand(8, generator=own), torch.native_dropout(x, 0.5, True)[0]]
            return [*draws, torch.dropout(x, 0.5, True), torch.multinomial(x, 2), noisy(x)]

        state, own_state = torch.get_rng_state(), own.get_state()
        with session(me) as boot, boot.capture("step") as graph:
            results = work()
            inside = torch.get_rng_state(), own.get_state()
        assert all(map(torch.equal, inside, (state, own_state)))
        graph.replay()
        torch.set_rng_state(state), own.set_state(own_state)
        assert all(map(torch.equal, results, work()))
        boot.close()
