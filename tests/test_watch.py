"""``watch()`` and ``graphlife run``, on programs that know nothing of graphlife."""

import gc
import textwrap
import threading

import pytest
import torch

from graphlife import StaleGraph, UsageError, live_resources, watch
from tests.support.helpers import capture_foreign, kinds, names, python, session

PREAMBLE = """
import sys
import torch

def capture(x):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.add_(1)
    return graph

def ones():
    return torch.ones(256, device="cuda")
"""

PROGRAMS = {  # the program, its exit status, and a line of its summary
    "sound": ("x = ones(); graph = capture(x); graph.replay()", 0, "faults: 0, warnings: 0"),
    "resized": ("x = ones(); graph = capture(x); x.resize_(4096)", 3, "FAULT, moved"),
    "resized in a function": (
        """
        def main():
            x = ones(); graph = capture(x); graph.replay(); x.resize_(4096); graph.replay()
        main()
        """,
        3,
        "FAULT, moved",
    ),
    "a weight replaced": (
        """
        layer = torch.nn.Linear(2, 2).cuda().requires_grad_(False)
        graph = capture(layer.bias); graph.replay()
        layer.bias.data = layer.bias + 1; graph.replay()
        """,
        3,
        "StaleGraph: [rank 0] cannot replay: graph 'foreign/0' of 'watch' points at 'bias'",
    ),
    "replaced": ("x = ones(); g = capture(x); x = ones(); g.replay()", 3, "FAULT, orphaned"),
    "an output passed on and dropped": (
        """
        x, first = ones(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(first):
            hidden = x * 2
        second = capture(hidden)
        del hidden
        first.replay(); second.replay()
        """,
        0,
        "faults: 0, warnings: 1",
    ),
    "resized and captured again": (
        """
        x = ones(); graph = capture(x); graph.replay()
        x.resize_(4096); graph = capture(x); graph.replay()
        x.resize_(8192); del graph; graph = capture(x); graph.replay()
        """,
        0,
        "faults: 0, warnings: 2",
    ),
}


def run_script(folder, program, *before, after=()):
    (script := folder / "script.py").write_text(textwrap.dedent(program))
    return python(*before, script, *after, status=None, timeout=300)


@pytest.mark.cuda
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_status_tells_a_fault_from_a_sound_program(device, tmp_path, name):
    program, status, line = PROGRAMS[name]
    done = run_script(tmp_path, PREAMBLE + textwrap.dedent(program), "-m", "graphlife", "run")
    assert (done.returncode, line in done.stderr) == (status, True), done.stderr


@pytest.mark.parametrize(("ending", "status"), [("", 3), ("watching.close()", 0)])
def test_an_open_watch_sets_the_status_after_a_whole_shutdown(device, tmp_path, ending, status):
    program = f"""
        import atexit, torch, graphlife
        atexit.register(print, "shut down in order")
        watching, x = graphlife.watch(), torch.ones(256, device="{device}")
        with graphlife.CaptureSession("boot", device=x.device) as boot, boot.capture("step"):
            x.add_(1)
        x.resize_(4096)
        {ending}
    """
    done = run_script(tmp_path, program)
    assert (done.returncode, done.stdout) == (status, "shut down in order\n"), done.stderr
    assert ("FAULT, moved: graph 'step' of 'boot' points at 'x'" in done.stderr) == bool(status)


def test_a_bad_argument_is_refused():
    with pytest.raises(UsageError, match="strict of watch"):
        watch(strict="yes")


@pytest.mark.cuda
def test_a_watch_takes_what_no_session_owns_from_any_thread(run):
    @run()
    def _(me):
        x, graphs, before = torch.ones(256, device="cuda"), [], torch.cuda.graph.__enter__
        with watch(strict=True) as watching:
            with session(me) as boot:
                thread = threading.Thread(target=lambda: graphs.extend(capture_foreign(x.exp)))
                thread.start()
                thread.join(60)
                graphs.extend(capture_foreign(x.exp))
            assert [r.owner for r in live_resources() if r.kind == "graph"] == ["watch", "boot"]
            boot.close()
        assert torch.cuda.graph.__enter__ is before
        graphs[0].replay()
        assert (names(live_resources()), watching.verify()) == (["foreign/0"], [])
        x.resize_(4096)
        with pytest.raises(StaleGraph, match="has moved"):
            graphs[0].replay()
        assert kinds(watching.verify()) == ["moved"]
        graphs.clear()


@pytest.mark.cuda
def test_graphs_that_come_and_go_under_a_watch_leave_nothing(run):
    @run()
    def _(me):
        def objects_after(graphs):
            for _ in range(graphs):
                x = torch.ones(256, device="cuda")
                graph, _ = capture_foreign(x.exp, pool=torch.cuda.graph_pool_handle())
                graph.replay()
            del graph
            gc.collect()
            return len(gc.get_objects())

        with watch():
            before = objects_after(50)
            assert objects_after(200) - before < 100
