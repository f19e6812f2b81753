"""What only CUDA has: foreign graphs, pools, streams, and a context that can be lost."""

import threading
from unittest import mock

import pytest
import torch

from graphlife import (
    CaptureSession,
    ChannelBroken,
    GraphlifeError,
    StaleGraph,
    UsageError,
    configure_logging,
)
from graphlife.core.capture import naming
from graphlife.devices.selection import resolve
from graphlife.testing import assert_no_leaks, usage
from tests.support.helpers import (
    capture_foreign,
    capture_in,
    communicator,
    declared,
    logged,
    names,
    part,
    session,
    total,
)

pytestmark = pytest.mark.cuda


def test_foreign_graphs_are_listed_replayable_and_reset_with_their_owner(run):
    @run()
    def _(me):
        x = torch.zeros(4, device="cuda")
        with session(me) as boot:
            first, _ = capture_foreign(lambda: x.add_(1))
            second = torch.cuda.CUDAGraph()
            with torch.cuda.stream(torch.cuda.Stream()):
                second.capture_begin()
                x.add_(10)
                second.capture_end()
        handles = dict(boot.graphs)
        assert list(handles) == ["foreign/0", "foreign/1"]
        first.replay()
        handles["foreign/1"].replay()
        assert isinstance(first, torch.cuda.CUDAGraph)
        assert x.tolist() == [11] * 4
        boot.close()
        assert type(first) is torch.cuda.CUDAGraph
        with pytest.raises(
            RuntimeError, match=r"without a preceding successful capture|capture_end"
        ):
            first.replay()
        with pytest.raises(StaleGraph):
            handles["foreign/1"].replay()


def test_foreign_graphs_stay_their_makers_to_drop_or_reuse(run):
    @run()
    def _(me):
        x = torch.zeros(4, device="cuda")
        with session(me) as boot:
            dropped, _ = capture_foreign(lambda: x.add_(1))
            reused, _ = capture_foreign(lambda: x.add_(1))
        handles = list(boot.graphs.values())
        replay = dropped.replay
        del dropped
        replay()
        x.zero_()
        del replay
        assert names(boot.resources) == ["foreign/1"]
        reused.reset()
        with torch.cuda.graph(reused):
            x.add_(5)
        for handle in handles:
            with pytest.raises(StaleGraph):
                handle.replay()
        boot.close()
        reused.replay()
        assert x.tolist() == [5] * 4


def test_torch_is_patched_only_while_a_session_is_open_and_only_for_its_thread(run):
    @run()
    def _(me):
        def methods():
            return dict(vars(torch.cuda.CUDAGraph)), torch.cuda.graph.__enter__

        x, before, theirs = torch.zeros(4, device="cuda"), methods(), []
        with session(me, disposable=True) as boot:
            thread = threading.Thread(
                target=lambda: theirs.extend(capture_foreign(lambda: x.add_(1)))
            )
            thread.start()
            thread.join(60)
            assert boot.resources == []
        assert methods() == before
        theirs[0].replay()
        assert x.tolist() == [1] * 4


def test_a_foreign_capture_that_never_ends_is_cleaned_up(run):
    @run()
    def _(me):
        x, stream = torch.zeros(4, device="cuda"), torch.cuda.current_stream()
        for raised in (KeyError, UsageError):
            graph = torch.cuda.CUDAGraph()
            with pytest.raises(raised), session(me) as boot:
                torch.cuda.set_stream(torch.cuda.Stream())
                graph.capture_begin()
                x.add_(1)
                if raised is KeyError:
                    raise KeyError
            assert (boot.state, torch.cuda.current_stream()) == ("rolled_back", stream)
            assert torch.randn(4, device="cuda").isfinite().all()


def test_refused_captures_leave_stream_and_generator_alone(run):
    @run()
    def _(me):
        x, stream = torch.zeros(4, device="cuda"), torch.cuda.current_stream()
        with session(me, disposable=True) as boot:
            with boot.capture("outer") as graph:
                with pytest.raises(UsageError, match="is being captured"):
                    capture_foreign(lambda: None)
                x.add_(1)
            with pytest.raises(UsageError, match="pool"), boot.capture("b", pool="shared"):
                pass
            with pytest.raises(RuntimeError), boot.capture("b", pool=(7, 7)):
                pass
            with pytest.raises(RuntimeError, match="non-default stream"):
                torch.cuda.CUDAGraph().capture_begin()
            assert torch.cuda.current_stream() == stream
            assert torch.randn(4, device="cuda").isfinite().all()
            graph.replay()
            assert x.tolist() == [1] * 4


def test_a_foreign_graphs_own_replay_reports_a_broken_channel(run):
    @run(2)
    def _(me):
        reduce, x = communicator(me, timeout=1), part(me)
        with session(me) as boot:
            graph, y = capture_foreign(lambda: reduce.all_reduce(x))
        if me.rank == 0:
            graph.replay()
            assert y.isnan().all()
            with pytest.raises(ChannelBroken, match="rank 1"):
                graph.replay()
        boot.close()


def test_a_collective_captured_with_no_owner_is_refused(run):
    @run(2)
    def _(me):
        reduce, x = communicator(me), part(me)
        with pytest.raises(UsageError, match="outside any CaptureSession"):
            capture_foreign(lambda: reduce.all_reduce(x + 1))


def test_each_owner_captures_on_a_stream_that_torch_hands_to_nobody(run):
    @run()
    def _(me):
        x, streams = torch.zeros(4, device="cuda"), set()
        with session(me, disposable=True):
            for name in ("target", "draft"):
                with CaptureSession(name) as owner, owner.capture("step"):
                    streams.add(torch.cuda.current_stream().cuda_stream)
                    x.add_(1)
        dealt = {torch.cuda.Stream(priority=p).cuda_stream for p in (0, -1) for _ in range(100)}
        assert len(streams) == 2 and not streams & dealt


@pytest.mark.parametrize("kind", ["handle", "MemPool"])
def test_a_pool_whose_only_graphs_were_discarded_takes_the_real_capture(run, style, kind):

    @run()
    def _(me):
        x = torch.eye(256, device="cuda")
        x @ x
        keeper = torch.cuda.MemPool() if kind == "MemPool" else None
        pool = keeper.id if keeper else torch.cuda.graph_pool_handle()

        def capture(owner):
            if style == "foreign":
                return capture_foreign(lambda: x @ x + 1, pool=pool)
            with owner.capture("step", pool=keeper or pool) as graph:
                return graph, x @ x + 1

        survivors = []
        for keep_output in (False, True, True):
            with session(me, "profile", disposable=True) as profile:
                survivors.append(capture(profile) if keep_output else capture(profile)[0])
        with session(me) as boot:
            graph, y = capture(boot)
        graph.replay()
        assert torch.equal(y, x + 1)
        boot.close()


def test_graphs_in_one_pool_share_memory_across_owners(run, tmp_path):
    @run()
    def _(me):
        configure_logging(tmp_path)
        x, pool = torch.ones(16 << 20, device="cuda"), torch.cuda.graph_pool_handle()
        baseline = usage()
        with session(me) as boot:
            for name in ("target", "draft"):
                with CaptureSession(name) as owner, owner.capture("step", pool=pool):
                    x.copy_(x * 2)
        pairs = zip(declared(boot.resources), logged(tmp_path, "capture.finished"), strict=True)
        pooled = [resource.nbytes - event["driver_nbytes"] for resource, event in pairs]
        assert [nbytes >= x.nbytes for nbytes in pooled] == [True, False]
        boot.close()
        assert_no_leaks(baseline)


def test_a_rollback_spares_the_matmul_scratch_of_earlier_graphs(run):
    @run()
    def _(me):
        a = torch.randn(16, 1 << 16, device="cuda", dtype=torch.bfloat16)
        expected = a @ a.T
        with session(me) as boot:
            with boot.capture("kept") as graph:
                y = a @ a.T
            mark = boot.checkpoint()
            with boot.capture("dropped"):
                a @ a.T
            boot.rollback(mark)
        with session(me, "profile", disposable=True) as profile, profile.capture("dropped"):
            a @ a.T
        canaries = [torch.ones(8 << 20, device="cuda") for _ in range(4)]
        graph.replay()
        assert torch.equal(y, expected) and all(canary.eq(1).all() for canary in canaries)
        boot.close()


def test_expandable_segments(run):

    @run(2, env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
    def _(me):
        reduce, x = communicator(me), part(me)
        assert all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
        with session(me) as boot, boot.capture("step") as graph:
            before, inside = reduce.all_reduce(x), reduce.all_reduce(x * 2)
        graph.replay()
        assert torch.equal(before, total(me)) and torch.equal(inside, 2 * total(me))
        boot.close()


def test_a_lost_context_is_called_that_and_the_peer_is_told(run):
    @run(2, leaks=True)
    def errors(me):
        x, undone = torch.zeros(4, device="cuda"), []
        beyond = torch.tensor([99], device="cuda")
        with pytest.raises(GraphlifeError) as raised, session(me) as boot:
            boot.defer("undo", lambda: undone.append(1))
            if me.rank == 1:
                x[beyond]  # trips a device-side assertion
        assert undone == [1]
        return str(raised.value)

    assert all("beyond repair" in error and "Restart" in error for error in errors)
    assert "rank 1 failed" in errors[0]


@pytest.mark.parametrize("is_driver_old", [False, True])
def test_a_busy_device_holds_everything_back_until_the_next_close(run, is_driver_old):
    @run()
    def _(me):
        x = torch.zeros(4, device="cuda")
        if is_driver_old:
            resolve(me.device, "the test")._can_poll = False
        with session(me, timeout=1) as boot, boot.capture("step"):
            x.add_(1)
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(int(6e9))
        with pytest.raises(GraphlifeError, match="still busy after 1 s"):
            boot.close()
        assert (boot.state, names(boot.resources)) == ("broken", ["step"])
        torch.cuda.synchronize()
        boot.close()


def test_each_capture_is_an_nvtx_range_even_if_it_fails(run, style):
    @run()
    def _(me):
        x, nvtx = torch.zeros(4, device="cuda"), torch.cuda.nvtx
        with (
            mock.patch.object(nvtx, "range_start", wraps=nvtx.range_start) as start,
            mock.patch.object(nvtx, "range_end", wraps=nvtx.range_end) as end,
            pytest.raises(ZeroDivisionError),
            session(me, "bøot") as boot,
        ):
            kept = capture_in(
                boot, style, "step", lambda: (x + 1, start.call_count, end.call_count)
            )
            capture_in(boot, style, "bad", lambda: (x + 1, 1 / 0))
        assert kept[1][1:] == (1, 0) and start.call_count == end.call_count == 2
        label = "step" if style == "own" else "foreign/0"
        assert start.call_args_list[0].args == (f"graphlife capture '{label}' of 'b\\xf8ot'",)
        del kept


def test_foreign_graphs_take_the_name_that_is_in_force(run):
    @run()
    def _(me):
        x, kept = torch.zeros(4, device="cuda"), []
        with session(me) as boot:
            for name in ("full/8", "piecewise/8", "piecewise/8", "full/8"):
                with naming(name):
                    kept.append(capture_foreign(lambda: x.add_(1)))
            kept.append(capture_foreign(lambda: x.add_(1)))
        assert [*boot.graphs] == ["full/8", "piecewise/8", "piecewise/8#2", "full/8#2", "foreign/4"]
        boot.close()


def test_a_capture_that_is_ended_in_two_steps_is_recorded_and_audited(run):
    if not hasattr(torch.cuda.CUDAGraph, "capture_end_pre"):
        pytest.skip("needs torch 2.14")

    @run()
    def _(me):
        x, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
        with session(me) as boot, torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            x.add_(1)
            graph.capture_end_pre()
            graph.instantiate()
            graph.capture_end_post()
        graph.replay()
        assert x.tolist() == [1] * 4
        assert [resource.kind for resource in boot.resources] == ["pinned", "graph"]
        boot.close()


def test_torchs_own_exit_runs_after_an_error_in_its_block(run):
    @run()
    def _(me):
        x, block, stream = (
            torch.zeros(4, device="cuda"),
            torch.cuda.graph,
            torch.cuda.current_stream(),
        )
        with (
            mock.patch.object(
                block, "__exit__", autospec=True, side_effect=block.__exit__
            ) as leave,
            session(me) as boot,
            pytest.raises(ZeroDivisionError),
        ):
            capture_foreign(lambda: x.add_(1).shape[0] / 0)
        assert (leave.call_count, boot.resources, torch.cuda.current_stream()) == (1, [], stream)


@pytest.mark.alone
def test_the_ledger_counts_what_the_driver_takes_for_graphs(run, style):
    @run()
    def _(me):
        x, kept = torch.zeros(4, device="cuda"), []

        def work():
            for _ in range(1000):
                x.add_(1)

        kept.append(capture_foreign(work))
        free = torch.cuda.mem_get_info()[0]
        with session(me) as boot:
            kept += (capture_in(boot, style, str(number), work) for number in range(30))
        for graph in boot.graphs.values():
            graph.replay()
        torch.cuda.synchronize()
        taken = free - torch.cuda.mem_get_info()[0]
        counted = sum(resource.nbytes for resource in declared(boot.resources))
        assert taken > 16 << 20 and counted == pytest.approx(taken, rel=0.1)
        boot.close()
