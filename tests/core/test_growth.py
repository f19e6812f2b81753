"""Costs are linear, and what has ended is not kept. Work is counted in lines of Python."""

import gc
import sys
from pathlib import Path

import pytest
import torch

import graphlife
from benchmarks.growth import PATTERNS
from graphlife import CaptureSession
from graphlife._session import HOOKS
from graphlife.core import capture
from graphlife.core.consensus.store_group import single_rank
from graphlife.core.scope import Scope
from graphlife.core.settings import Mode
from graphlife.devices.selection import resolve
from tests.support.helpers import capture_foreign

PACKAGE = str(Path(graphlife.__file__).parent)


def lines_run(job, count):
    lines = 0

    def trace(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return trace if frame.f_code.co_filename.startswith(PACKAGE) else None

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        job(count)
    finally:
        sys.settrace(earlier)
    return lines


@pytest.mark.parametrize("pattern", PATTERNS)
def test_five_times_as_much_is_five_times_the_work(pattern):
    job, _ = PATTERNS[pattern]
    assert lines_run(job, 150) <= 5.1 * lines_run(job, 30)


@pytest.mark.parametrize("options", [{"lazy": True}, {"on_error": "skip"}])
def test_a_size_costs_the_same_however_many_were_captured_before_it(options):
    def job(count):
        x, sizes = torch.ones(count), range(1, count + 1)
        with CaptureSession("boot", device="cpu") as boot:
            decode = boot.runner("decode", torch.neg, x, sizes=sizes, **options)
        for size in sizes:
            decode(size)
        boot.close()

    assert lines_run(job, 150) <= 5.1 * lines_run(job, 30)


@pytest.mark.cpu
def test_sessions_side_by_side_do_not_each_search_the_whole_heap(run):
    @run()
    def _(me):
        passes, sessions = [], []
        gc.freeze(), gc.disable()
        gc.callbacks.append(lambda phase, info: passes.append(phase))
        for number in range(200):
            with (
                CaptureSession(str(number), device="cpu", audit="off") as boot,
                boot.capture("step"),
            ):
                sessions.append(boot)
        assert passes.count("start") == 33 + 2  # each of the first, then at 64 and at 128 graphs
        for boot in sessions:
            boot.close()


def objects_after(job, times):
    for _ in range(times):
        job()
    gc.collect()
    return len(gc.get_objects())


@pytest.mark.cpu
def test_a_watchs_scope_keeps_nothing_of_graphs_that_have_ended(run):
    """The CPU has no external graphs, so this makes the calls that CUDA's patches make."""

    @run()
    def _(me):
        scope = Scope.outermost("watch", single_rank(), resolve("cpu", "the test"), 60, HOOKS)
        scope.is_watch, scope.audit, x, labels = True, Mode.ON, torch.ones(4), set()

        def come_and_go():
            backend = scope.device.new_graph("a graph", None, scope.serial, 60)
            record = capture.begin(scope, capture.external_label(scope), backend)
            x.add_(1)
            entry = capture.finish(scope, record)
            labels.update(scope.graphs)
            backend.reset(), entry.retire(), entry.close()

        few = objects_after(come_and_go, 20)
        assert objects_after(come_and_go, 200) - few < 20
        assert (scope.graphs, scope.entries, [*scope.manifest], len(labels)) == ({}, {}, [], 220)


@pytest.mark.cuda
def test_a_watch_keeps_nothing_of_graphs_that_have_come_and_gone(run):
    @run()
    def _(me):
        x = torch.ones(4, device=me.device)

        def come_and_go():
            capture_foreign(lambda: x.add_(1))[0].replay()

        with graphlife.watch():
            few = objects_after(come_and_go, 20)
            assert objects_after(come_and_go, 200) - few < 200
