"""Sums, routes, and channels that keep out of each other's way."""

import contextlib
import ctypes
import gc
import itertools
import time

import pytest
import torch
import torch.distributed as dist

from graphlife import (
    CaptureAborted,
    CaptureSession,
    ChannelBroken,
    OneShotAllReduce,
    UsageError,
    configure_logging,
    live_resources,
)
from tests.support.helpers import (
    SHORT,
    communicator,
    part,
    read_events,
    refused,
    scheduled,
    schedules,
    session,
    synchronize,
    total,
    wait_for,
)
from tests.support.references import DTYPES, exercise, norm_case


def test_every_bit_pattern_is_data(run):
    @run(2)
    def _(me):
        bits = torch.arange(-(2**15), 2**15, device=me.device).short().repeat_interleave(2)
        for schedule, dtype in itertools.product(schedules(me), DTYPES):
            with scheduled(schedule), contextlib.closing(communicator(me)) as reduce:
                x = bits.view(dtype)
                y, expected = reduce.all_reduce(x), (x.float() + x.float()).to(dtype)
                assert reduce.route(x).backend == "kernel"
                assert torch.equal(y.isnan(), expected.isnan())
                numbers = ~expected.isnan()
                assert torch.equal(
                    y[numbers].view(torch.int16), expected[numbers].view(torch.int16)
                )


def test_layouts_may_differ_between_ranks(run):
    @run(2)
    def _(me):
        shape, half = (6, 11), torch.float16
        x, expected = part(me, shape, dtype=half), total(me, shape, dtype=half)
        with contextlib.closing(communicator(me)) as reduce:
            shifted = x.new_zeros(67)[me.rank :][:66].view(shape).copy_(x)
            frame = x.new_full((70,), 7)
            out = frame[2 - me.rank :][:66].view(shape)
            assert reduce.all_reduce(shifted, out) is out and torch.equal(out, expected)
            assert frame[: 2 - me.rank].eq(7).all() and frame[68 - me.rank :].eq(7).all()

            strided = x.T.contiguous().T if me.rank else x
            assert torch.equal(reduce.all_reduce(strided, x.new_empty(11, 6).T), expected)
            assert reduce.all_reduce(x[0, 0]).equal(expected[0, 0])
            assert reduce.all_reduce(x, x) is x and torch.equal(x, expected)


@pytest.mark.parametrize("max_bytes", [0, 1024])
def test_out_may_overlap_a_strided_input(run, max_bytes):
    @run(2)
    def _(me):
        with contextlib.closing(communicator(me, max_bytes=max_bytes)) as reduce:
            row, square = part(me, 64), part(me, (8, 8))
            assert torch.equal(reduce.all_reduce(row[::2], row[16:48]), total(me, 64)[::2])
            assert torch.equal(reduce.all_reduce(square.T, square), total(me, (8, 8)).T)


def test_only_a_dtype_that_a_backend_cannot_sum_is_refused(run, device):
    @run(2, backend="nccl" if device == "cuda" else "gloo")
    def _(me):
        reduce = communicator(me)
        for dtype in (torch.int16, torch.float8_e4m3fn):
            for call in (reduce.all_reduce, reduce.route):
                with pytest.raises(UsageError, match=r"x of 'all_reduce#0' is .* Pass one of"):
                    call(part(me, dtype=dtype))
        for dtype in (torch.float64, torch.bool, torch.int8, torch.int64, torch.complex64):
            x = torch.eye(3, device=me.device).to(dtype)
            assert torch.equal(reduce.all_reduce(x[me.rank]), x[0] + x[1])
        reduce.close()


def test_a_peer_that_never_comes_to_the_fallback_breaks_it(run, tmp_path):
    @run(2)
    def _(me):
        reduce = communicator(me, max_bytes=0, timeout=SHORT)
        if me.rank == 0:
            with pytest.raises(ChannelBroken, match=r"all_reduce#0 of .* failed in gloo"):
                reduce.all_reduce(part(me))
            (tmp_path / "broken").touch()
        wait_for(tmp_path / "broken")


@pytest.mark.cpu
def test_a_peer_that_never_replays_the_fallback_breaks_it(run, tmp_path):
    @run(2)
    def _(me):
        reduce, x = communicator(me, max_bytes=0), part(me)
        with session(me, timeout=SHORT) as boot, boot.capture("step") as graph:
            reduce.all_reduce(x)
        if me.rank == 0:
            with pytest.raises(ChannelBroken, match="failed in a replay"):
                graph.replay()
            (tmp_path / "broken").touch()
        wait_for(tmp_path / "broken")
        boot.close()


def test_an_eager_fallback_never_pairs_with_a_captured_one(run, device):
    @run(2, backend="nccl" if device == "cuda" else "gloo")
    def _(me):
        reduce, x = communicator(me, max_bytes=0), part(me)
        with pytest.raises(CaptureAborted, match="the capture of"), session(me) as boot:
            for _ in range(2 - me.rank):
                reduce.all_reduce(x)
            with boot.capture("step"):
                reduce.all_reduce(x)
        assert torch.equal(reduce.all_reduce(x), total(me))


def test_a_rank_that_fails_before_a_captured_fallback_of_a_new_size_is_named(run, device):
    """NCCL connects each algorithm at its first use, and waits for all ranks while it does."""

    @run(2, backend="nccl" if device == "cuda" else "gloo")
    def _(me):
        reduce, small, large = communicator(me, max_bytes=0), part(me, 1), part(me, 1 << 22)
        reduce.warmup()
        expected = KeyError if me.rank else CaptureAborted
        with pytest.raises(expected), session(me) as boot, boot.capture("step"):
            reduce.all_reduce(small)
            if me.rank:
                raise KeyError
            reduce.all_reduce(large)
            pytest.fail("rank 0 went into the collective alone")


@pytest.mark.cuda
@pytest.mark.parametrize("launcher", ["cuLaunchKernel", "cuLaunchCooperativeKernel"])
@pytest.mark.parametrize("signal", ["griddepcontrol.launch_dependents;", ""], ids=["signal", "no"])
def test_a_call_starts_during_the_kernel_before_it_and_waits_for_its_end(run, launcher, signal):
    source = """
    extern "C" __global__ void late(float* x) {
    #if __CUDA_ARCH__ >= 900
      asm volatile("SIGNAL");
    #endif
      for (const long long began = clock64(); clock64() - began < 20'000'000;) {}
      x[threadIdx.x] += 1;
    }""".replace("SIGNAL", signal)

    @run(2)
    def _(me):
        from graphlife.devices.cuda.compiler import compile_cubin
        from graphlife.devices.cuda.driver import call, cu
        from graphlife.devices.cuda.nodes import capturing_graph

        reduce, x = communicator(me), torch.zeros(1024, device=me.device)
        capability = torch.cuda.get_device_capability()
        cubin = compile_cubin("late", {"late.cu": source}, "sm_{}{}".format(*capability), [])
        late = call(cu.cuModuleGetFunction, call(cu.cuModuleLoadData, cubin), b"late")

        def step():
            where = 1, 1, 1, len(x), 1, 1, 0, torch.cuda.current_stream().cuda_stream
            arguments = (x.data_ptr(),), (ctypes.c_void_p,)
            extra = [0] * (launcher == "cuLaunchKernel")
            call(getattr(cu, launcher), late, *where, arguments, *extra)
            return reduce.all_reduce(reduce.all_reduce(x))

        with session(me, disposable=True) as boot:
            assert step().eq(4).all() and step().eq(8).all()
            with boot.capture("step") as graph:
                y = step()
                handle = capturing_graph(torch.cuda.current_stream().cuda_stream)
                *_, edges, count = cu.cuGraphGetEdges(handle, 2)
                ports = sorted(edge.from_port for edge in edges[:count])
            signalled, begun = 1, 2
            assert ports == ([signalled, begun] if capability >= (9, 0) else [0, 0])
            for expected in (12, 16):
                graph.replay()
                assert y.eq(expected).all()


def test_what_the_kernel_cannot_take_goes_to_torch_distributed(run, tmp_path):
    @run(2)
    def _(me):
        configure_logging(tmp_path)
        reduce = communicator(me, max_bytes=256)
        assert reduce.route(part(me, 64)).backend == "kernel"
        for size, dtype in 2 * [(65, torch.float32), (8, torch.int32)]:
            x = part(me, size, dtype=dtype)
            assert reduce.route(x).backend == "fallback"
            assert torch.equal(reduce.all_reduce(x), total(me, size, dtype=dtype))
            assert torch.equal(x, part(me, size, dtype=dtype))
        reduce.close()

    reasons = [e["reason"] for e in read_events(tmp_path, 0) if e["event"] == "route.fallback"]
    assert reasons == [
        "the tensor is above all_reduce's cutoff of 256 bytes",
        "the all_reduce kernel does not take int32",
    ]


@pytest.mark.parametrize("warm", [True, False])
def test_kernel_and_fallback_share_a_graph(run, device, warm):
    @run(2, backend="nccl" if device == "cuda" else "gloo")
    def _(me):
        reduce = OneShotAllReduce(dist.new_group(), device=me.device, max_bytes=256)
        small, large = part(me, 64), part(me, 4096)
        with session(me) as boot:
            if warm:
                reduce.warmup()
            with boot.capture("step") as graph:
                sums = reduce.all_reduce(small), reduce.all_reduce(large)
        for seed in (1, 2):
            small.copy_(part(me, 64, seed))
            large.copy_(part(me, 4096, seed))
            graph.replay()
            assert torch.equal(sums[0], total(me, 64, seed))
            assert torch.equal(sums[1], total(me, 4096, seed))
        boot.close()
        dist.destroy_process_group()  # waits for ever if a graph that holds NCCL is still alive


def test_the_norm_falls_back_in_a_graph_too(run, device):
    @run(2, backend="nccl" if device == "cuda" else "gloo")
    def _(me):
        reduce = communicator(me, max_bytes=256)
        with session(me, disposable=True) as boot:
            exercise(boot, reduce, [norm_case(me, (3, 64), dtype) for dtype in DTYPES])
            assert all(" by kernel" not in item.text for item in boot._scope.manifest)


@pytest.mark.cuda
def test_a_fallback_that_cannot_be_captured_is_named(run):
    @run(2)
    def _(me):
        reduce, x = communicator(me, max_bytes=16), part(me)
        with session(me, disposable=True) as boot, boot.capture("step"):
            with pytest.raises(UsageError, match=r"cannot capture .* NCCL"):
                reduce.all_reduce(x)
            x.add_(1)


def test_one_rank_needs_no_channel(run):
    @run()
    def _(me):
        reduce, x = communicator(me), part(me)
        reduce.warmup()
        y = reduce.all_reduce(x)
        assert reduce.route(x).backend == "fallback"
        assert torch.equal(y, x) and y.data_ptr() != x.data_ptr()


@pytest.mark.cpu
def test_ranks_on_different_hosts_all_fall_back(run):
    @run(3)
    def _(me):
        from graphlife.comm import handshake

        if me.rank == 2:
            handshake._host = lambda: ["another host"]
        reduce, x = communicator(me), torch.ones(4)
        assert reduce.route(x).reason.startswith("ranks 0 and 2 are on different hosts")
        assert reduce.all_reduce(x).tolist() == [3] * 4


def test_sums_follow_the_order_of_the_group(run):
    @run(3)
    def _(me):
        order = [2, 1, 0]
        store = dist.PrefixStore("reversed", me.group.get_group_store())
        group = dist.ProcessGroup(store, order.index(me.rank), 3)
        dist.distributed_c10d._world.pg_group_ranks[group] = {r: i for i, r in enumerate(order)}
        with contextlib.closing(OneShotAllReduce(group, device=me.device)) as reduce:
            assert torch.equal(reduce.all_reduce(part(me)), total(me, ranks=order))


def test_a_communicator_and_its_channel_can_be_made_inside_a_capture(run, tmp_path):
    """With a cold kernel cache."""

    @run(3, env={"XDG_CACHE_HOME": str(tmp_path)})
    def _(me):
        x = part(me)
        with session(me) as boot, boot.capture("step") as graph:
            doubled = x * 2
            reduce = communicator(me)
            y = reduce.all_reduce(doubled)
        graph.replay()
        assert torch.equal(y, 2 * total(me))
        assert [resource.kind for resource in boot.resources] == ["channel", "pinned", "graph"]
        boot.close()
        reduce.close()


def test_target_and_draft_replay_at_once_in_opposite_orders(run, device):
    """On the CPU, threads stand where streams do."""
    from concurrent.futures import ThreadPoolExecutor

    @run(2)
    def _(me):
        reduce = communicator(me)
        inputs, outputs, graphs = [part(me, 4096), part(me, 4096)], [], []
        shared_stream = torch.cuda.Stream() if device == "cuda" else None
        with session(me) as boot:
            for name, x in zip(("target", "draft"), inputs, strict=True):
                with CaptureSession(name) as inner:
                    if device == "cuda":
                        graph = torch.cuda.CUDAGraph()
                        block = torch.cuda.graph(graph, stream=shared_stream)
                    with block if device == "cuda" else inner.capture("step") as captured:
                        outputs.append(reduce.all_reduce(x))
                    graphs.append(captured or graph)
        channels = [r.owner for r in boot.resources if r.kind == "channel"]
        assert channels == ["boot/target", "boot/draft"]

        ordered = graphs[::-1] if me.rank else graphs
        streams = [torch.cuda.Stream() for _ in graphs] if device == "cuda" else []
        for seed in range(0, 20, 2):
            for offset, x in enumerate(inputs):
                x.copy_(part(me, 4096, seed + offset))
            synchronize(me)
            if device == "cuda":
                for stream, graph in zip(streams, ordered, strict=True):
                    with torch.cuda.stream(stream):
                        graph.replay()
            else:
                with ThreadPoolExecutor(2) as threads:
                    list(threads.map(lambda graph: graph.replay(), ordered))
            synchronize(me)
            for offset, y in enumerate(outputs):
                assert torch.equal(y, total(me, 4096, seed + offset))
        boot.close()


def test_an_odd_graph_between_eager_calls_with_a_slow_rank(run):
    """Inside the session, the eager calls share the graph's channel."""

    @run(3, timeout=300)
    def _(me):
        reduce, sizes = communicator(me), (1000, 16, 16384)
        inputs = [part(me, size) for size in sizes]

        def exercise():
            results = []
            for seed in range(1, 16):
                for x, size in zip(inputs, sizes, strict=True):
                    x.copy_(part(me, size, seed))
                time.sleep(0.01 if me.rank == seed % 3 else 0)
                graph.replay()
                results += [(y.clone(), y.numel(), seed) for y in outputs]
                for size in (5, 9000, 130)[: seed % 4]:
                    results.append((reduce.all_reduce(part(me, size, seed)), size, seed))
            assert all(torch.equal(y, total(me, size, seed)) for y, size, seed in results)

        with session(me) as boot:
            with boot.capture("step") as graph:
                outputs = [reduce.all_reduce(x) for x in inputs]
            exercise()
        exercise()
        boot.close()
        reduce.close()


@pytest.mark.cuda
def test_each_stream_has_its_own_eager_channel(run):
    @run(2)
    def _(me):
        reduce, inputs, sums = communicator(me), [part(me, seed=seed) for seed in (0, 1)], {}
        streams = [torch.cuda.Stream(), torch.cuda.Stream()]
        for order in ((0, 1), (me.rank, 1 - me.rank)):
            synchronize(me)
            for which in order:
                with torch.cuda.stream(streams[which]):
                    sums[which] = reduce.all_reduce(inputs[which])
        synchronize(me)
        assert all(torch.equal(y, total(me, seed=which)) for which, y in sums.items())
        assert len(live_resources()) == 2
        reduce.close()


@pytest.mark.cuda
def test_calls_on_forked_streams_keep_their_order_on_one_channel(run):
    @run(2)
    def _(me):
        reduce, inputs = communicator(me), [part(me, seed=seed) for seed in (0, 1)]
        side = torch.cuda.Stream()

        def step():
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                torch.cuda._sleep(20_000_000 * me.rank + 1)
                first = reduce.all_reduce(inputs[0])
            second = reduce.all_reduce(inputs[1])
            torch.cuda.current_stream().wait_stream(side)
            return first, second

        with session(me) as boot:
            eager = step()
            with boot.capture("step") as graph:
                replayed = step()
        graph.replay()
        for sums in (eager, replayed):
            assert all(torch.equal(y, total(me, seed=seed)) for seed, y in enumerate(sums))
        boot.close()


def test_a_peer_that_never_comes_breaks_the_channel_and_nothing_else(run, tmp_path):
    @run(2)
    def _(me):
        reduce, x = communicator(me, timeout=SHORT), part(me)
        with session(me) as boot, boot.capture("step") as graph:
            y = reduce.all_reduce(x)
            for _ in range(100):  # a broken channel waits no more, or this would take minutes
                reduce.all_reduce(x)
        if me.rank == 0:
            with pytest.raises(ChannelBroken, match="rank 1 did not send its part") as raised:
                graph.replay()
                synchronize(me)
                graph.replay()
            assert raised.value.rank == 1 and y.isnan().all()
            (tmp_path / "broken").touch()
        else:
            wait_for(tmp_path / "broken")
            with pytest.raises(ChannelBroken, match="rank 0 left it"):
                graph.replay()
                synchronize(me)
                graph.replay()
        boot.close()
        assert torch.equal(reduce.all_reduce(x), total(me))
        reduce.close()


def test_a_peer_that_never_opens_the_eager_channel_is_named(run):
    @run(2)
    def _(me):
        reduce = communicator(me, timeout=SHORT)
        if me.rank == 0:
            with pytest.raises(ChannelBroken, match="rank 1 did not reach the opening"):
                reduce.all_reduce(part(me))
        reduce.close()


def test_an_out_that_overlaps_itself_is_refused(run):
    @run(2)
    def _(me):
        with contextlib.closing(communicator(me)) as reduce:
            x, memory = part(me, (4, 4)), torch.zeros(64, device=me.device)
            compiled = torch.compile(reduce.all_reduce, backend="eager")
            for strides in [(1, 1), (3, 1), (2, 3), (0, 1)]:
                for call in (reduce.all_reduce, compiled):
                    with refused("out of .* overlaps itself"):
                        call(x, memory.as_strided((4, 4), strides))
            for strides in [(4, 1), (1, 4), (7, 2), (2, 16)]:
                out = memory.as_strided((4, 4), strides)
                assert torch.equal(reduce.all_reduce(x, out), total(me, (4, 4)))


def test_dropped_communicators_give_one_visible_warning(run):
    @run(2, leaks=True)
    def _(me):
        with pytest.warns(RuntimeWarning, match="'all_reduce#0' was dropped") as caught:
            for _ in range(3):
                communicator(me).all_reduce(part(me))
                gc.collect()
        assert len(caught) == 1
