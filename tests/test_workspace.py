"""Scratch memory: lanes, growth, and what a rollback returns."""

import contextlib
import gc

import pytest
import torch

from graphlife import CaptureSession, UsageError, Workspace, live_resources
from graphlife.testing import assert_no_leaks, usage
from tests.support.helpers import are_intact, canaries, capture_foreign, capture_in, kinds, session


def generations(resources):
    return [(r.owner, r.nbytes) for r in resources if r.kind == "workspace"]


def doubler(get, x):
    """Doubles ``x`` by way of scratch memory."""
    return lambda: get(x.shape, x.dtype).copy_(x) * 2


def test_growth_leaves_an_earlier_graph_its_memory(run, style):
    @run()
    def _(me):
        scratch, x = Workspace("attention", device=me.device), torch.ones(256, device=me.device)
        with session(me) as boot:
            address = scratch.get(256, x.dtype).data_ptr()
            graph, y = capture_in(boot, style, "small", doubler(scratch.get, x))
            assert scratch.get((64, 64), x.dtype).data_ptr() != address
        birds = canaries(x)
        graph.replay()
        assert y.eq(2).all() and are_intact(birds) and boot.verify() == []
        assert generations(boot.resources) == [("boot", 1024), ("boot", 16384)]
        assert [r.nbytes for r in boot.resources if r.kind == "pinned"] == [x.nbytes]
        boot.close()


@pytest.mark.cuda
def test_with_bare_torch_growth_lets_a_graph_write_on_others(run):
    @run()
    def _(me):
        x, arena = torch.ones(256, device="cuda"), [torch.empty(256, device="cuda")]
        graph, _ = capture_foreign(doubler(lambda *_: arena[0], x))
        arena[0] = torch.empty(64, 64, device="cuda")
        birds = canaries(x)
        graph.replay()
        assert not are_intact(birds)


def test_each_owner_has_a_lane_and_so_has_work_outside_any(run):
    @run()
    def _(me):
        scratch = Workspace("attention", device=me.device)
        views = [scratch.get(8, torch.int32)]
        with session(me) as boot:
            for name in ("target", "draft"):
                with CaptureSession(name):
                    views.append(scratch.get((2, 4), torch.int32))
                    assert scratch.get([3], torch.bfloat16).data_ptr() == views[-1].data_ptr()
        assert len({view.data_ptr() for view in views}) == 3
        assert (views[1].shape, views[1].dtype, views[1].device) == ((2, 4), torch.int32, me.device)
        owners = [owner for owner, _ in generations(live_resources())]
        assert owners == ["attention/eager", "boot/target", "boot/draft"]
        boot.close()
        assert generations(live_resources()) == [("attention/eager", 32)]
        scratch.close()


@pytest.mark.parametrize("audit", ["on", "off"])
def test_an_old_generation_goes_with_its_last_graph(run, audit):
    @run()
    def _(me):
        scratch, x = Workspace("attention", device=me.device), torch.ones(256, device=me.device)
        with session(me, audit=audit) as boot:
            scratch.get(16, x.dtype)
            capture_in(boot, "own", "unrelated", lambda: x.add_(0))
            scratch.get(256, x.dtype)
            assert generations(boot.resources) == [("boot", 1024)]
            mark = boot.checkpoint()
            capture_in(boot, "own", "a", doubler(scratch.get, x))
            scratch.get(512, x.dtype)
            assert generations(boot.resources) == [("boot", 1024), ("boot", 2048)]
            scratch.close()
            assert generations(boot.resources) == [("boot", 1024)]
            boot.rollback(mark)
            assert generations(boot.resources) == []
        boot.close()


def test_a_view_taken_before_the_capture_keeps_its_generation_too(run):
    @run()
    def _(me):
        scratch, x = Workspace("attention", device=me.device), torch.ones(256, device=me.device)
        with session(me) as boot:
            views = [scratch.get(256, x.dtype)]
            graph, y = capture_in(boot, "own", "a", doubler(lambda *_: views[0], x))
            views[0] = scratch.get(512, x.dtype)
        birds = canaries(x)
        graph.replay()
        assert y.eq(2).all() and are_intact(birds) and boot.verify() == []
        assert generations(boot.resources) == [("boot", 1024), ("boot", 2048)]
        boot.close()


def test_a_rollback_returns_what_was_grown(run):
    @run()
    def _(me):
        scratch, x = Workspace("attention", device=me.device), torch.ones(256, device=me.device)
        with session(me) as boot:
            graph, y = capture_in(boot, "own", "kept", doubler(scratch.get, x))
            address, mark = scratch.get(1, x.dtype).data_ptr(), boot.checkpoint()
            before = usage()
            capture_in(boot, "own", "large", lambda: scratch.get(1 << 22, x.dtype).zero_())
            boot.rollback(mark)
            assert_no_leaks(before)
            assert scratch.get(256, x.dtype).data_ptr() == address
            scratch.get(512, x.dtype)  # it is outgrown a second time
        graph.replay()
        assert y.eq(2).all() and boot.verify() == []
        boot.close()


def test_a_view_that_outlives_a_rollback_is_reported(run):
    @run()
    def _(me):
        scratch = Workspace("attention", device=me.device)
        with session(me, disposable=True) as profile:
            view = scratch.get(256, torch.float32)
        assert [(f.kind, f.nbytes) for f in profile.verify()] == [("leaked", view.nbytes)]
        del view
        assert kinds(profile.verify()) == []


def test_scratch_from_a_failed_capture_serves_the_next(run):
    @run()
    def _(me):
        scratch, x = Workspace("attention", device=me.device), torch.ones(256, device=me.device)
        with session(me) as boot:
            with pytest.raises(KeyError), boot.capture("a"), torch.inference_mode():
                scratch.get(256, x.dtype).zero_()
                raise KeyError
            scratch.get(256, x.dtype).zero_()
            scratch.get(512, x.dtype)
            assert generations(boot.resources) == [("boot", 2048)]
        boot.close()


@pytest.mark.cuda
def test_scratch_first_asked_for_in_a_capture_is_not_from_its_pool(run, style):
    @run()
    def _(me):
        scratch, x = Workspace("attention"), torch.ones(1 << 20, device="cuda")
        pool = torch.cuda.graph_pool_handle()

        def work():
            (x * 3).sum()  # frees a block of the pool that would just fit
            return doubler(scratch.get, x)()

        with session(me) as boot:
            graph, y = capture_in(boot, style, "a", work, pool=pool)
            address = scratch.get(1, x.dtype).data_ptr()
        (home,) = (
            s for s in torch.cuda.memory_snapshot() if 0 <= address - s["address"] < s["total_size"]
        )
        graph.replay()
        assert home["segment_pool_id"] == (0, 0) and y.eq(2).all() and boot.verify() == []
        boot.close()


@pytest.mark.cuda
def test_a_foreign_graph_that_is_dropped_frees_its_generation(run):
    @run()
    def _(me):
        scratch, x = Workspace("attention"), torch.ones(256, device="cuda")
        with session(me) as boot:
            graph, _ = capture_foreign(doubler(scratch.get, x))
            scratch.get(512, x.dtype)
        assert len(generations(boot.resources)) == 2
        del graph
        assert [(r.kind, r.nbytes) for r in boot.resources] == [("workspace", 2048)]
        boot.close()


@pytest.mark.cuda
def test_streams_have_lanes_of_their_own_and_a_capture_needs_an_owner(run):
    @run()
    def _(me):
        with contextlib.closing(Workspace("attention")) as scratch:
            first = scratch.get(8, torch.int8)
            with torch.cuda.stream(torch.cuda.Stream()):
                assert scratch.get(8, torch.int8).data_ptr() != first.data_ptr()
            with pytest.raises(UsageError, match="outside any CaptureSession"):
                capture_foreign(lambda: (first.add_(1), scratch.get(8, torch.int8)))


def test_bad_requests_change_nothing(run):
    @run()
    def _(me):
        scratch = Workspace("attention", device=me.device)
        address = scratch.get(4, torch.float32).data_ptr()
        for shape in (-1, (4, -2), (-2, -2), 1 << 50, (1 << 40, 1 << 40), (0, 1 << 70), 2.5, "4"):
            with pytest.raises(UsageError, match=r"rank 0.*workspace 'attention'"):
                scratch.get(shape, torch.float32)
        with pytest.raises(UsageError, match=r"Pass a torch\.dtype"):
            scratch.get(4, "float32")
        assert scratch.get((3, 0), torch.float32).shape == (3, 0)
        assert scratch.get((), torch.float32).data_ptr() == address
        scratch.close()
        scratch.close()
        with pytest.raises(UsageError, match="is closed"):
            scratch.get(4, torch.float32)
        with pytest.raises(UsageError, match="name of a Workspace"):
            Workspace("")


def test_dropping_an_unclosed_workspace_only_warns(run):
    @run(leaks=True)
    def _(me):
        scratch = Workspace("attention", device=me.device)
        scratch.get(4, torch.float32)
        with pytest.warns(RuntimeWarning, match="'attention' was dropped"):
            del scratch
            gc.collect()
        assert generations(live_resources()) == [("attention/eager", 16)]
