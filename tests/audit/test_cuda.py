"""What the audit reads from real CUDA graphs, and memory that has no tensor."""

import contextlib
import functools
import sys
import types
from unittest import mock

import pytest
import torch

from graphlife import CaptureAborted, CaptureSession, StaleGraph, configure_logging
from graphlife.audit import changes, memory_index, references, tensor_index
from graphlife.devices.cuda import native, nodes
from graphlife.devices.cuda.allocator import Blocks
from graphlife.devices.cuda.driver import call, cu
from tests.support import launches
from tests.support.collectors import COLLECTORS, collector
from tests.support.helpers import (
    are_intact,
    canaries,
    capture_foreign,
    capture_in,
    kinds,
    logged,
    python,
    session,
)

pytestmark = pytest.mark.cuda


def ones():
    return torch.ones(launches.COUNT, device="cuda")


def by_triton(source, target):
    from tests.support import triton_launches

    triton_launches.double(source, target)


def by_address(launch, *args, **options):
    return lambda source, target: launch(source.data_ptr(), target.data_ptr(), *args, **options)


LAUNCHES = {  # the launch, the kernel that a finding names, and whether that is proof
    "untyped": (by_address(launches.double), "untyped", True),
    "packed": (by_address(launches.double, packed=True), "untyped", True),
    "typed": (by_address(launches.double, "typed"), "typed(float const*, float*)", True),
    "in a struct": (by_address(launches.double, "in_struct"), "in_struct(Job)", False),
    "in a child graph": (by_address(launches.double_in_child_graph), "untyped", True),
    "Triton": (by_triton, "triton_double", True),
    "copy": (lambda source, target: target.copy_(source).mul_(2), "memcpy", True),
}


@pytest.mark.parametrize("name", LAUNCHES)
def test_an_evicted_cache_entry_lives_as_long_as_the_graph(run, name):
    launch, kernel, is_proven = LAUNCHES[name]

    @run()
    def _(me):
        out = ones()
        launches.double(out.data_ptr(), out.data_ptr())
        if name == "Triton":
            launch(out, out)

        def replay_after_eviction(graph, cache):
            cache.clear()
            birds = canaries(out)
            graph.replay()
            return out.mean().item(), are_intact(birds)

        cache = {"entry": ones()}
        bare, _ = capture_foreign(lambda: launch(cache["entry"], out))
        assert replay_after_eviction(bare, cache) == (14, True)

        cache = {"entry": ones()}
        with session(me) as boot:
            graph, _ = capture_in(boot, "own", "step", lambda: launch(cache["entry"], out))
        assert boot.verify() == []
        assert replay_after_eviction(graph, cache) == (2, True)
        found = [(f.kind, f.kernel, f.is_proven) for f in boot.verify()]
        assert found == [("orphaned", kernel, is_proven)]
        boot.close()


def test_fills_and_copies_from_the_host_are_read(run):
    @run()
    def _(me):
        filled, target, staged = ones(), ones(), torch.ones(launches.COUNT).pin_memory()
        with session(me) as boot, boot.capture("step"):
            stream = torch.cuda.current_stream().cuda_stream
            call(cu.cuMemsetD32Async, filled[4:].data_ptr(), 0, 8, stream)
            target.copy_(staged, non_blocking=True)
        addresses = {int(r.name.split()[-1], 16) for r in boot.resources if r.kind == "pinned"}
        assert addresses == {tensor.data_ptr() for tensor in (filled, target, staged)}
        del filled
        assert [(f.kind, f.kernel) for f in boot.verify()] == [("orphaned", "memset")]
        boot.close()


@pytest.mark.parametrize("source", ["driver", "torch"])
def test_memory_with_no_tensor_is_named_and_its_loss_aborts_the_commit(run, tmp_path, source):
    @run()
    def _(me):
        configure_logging(tmp_path)
        out = ones()
        allocate, free = {
            "driver": (lambda n: int(call(cu.cuMemAlloc, n)), lambda at: call(cu.cuMemFree, at)),
            "torch": (torch.cuda.caching_allocator_alloc, torch.cuda.caching_allocator_delete),
        }[source]
        address = allocate(4096)
        launches.double(address, out.data_ptr())
        with pytest.raises(CaptureAborted, match=r"4096 bytes .*freed"), session(me) as boot:
            with boot.capture("step"):
                launches.double(address + 1024, out.data_ptr())
            assert boot.verify() == []
            free(address)
            if source == "driver":
                allocate(4096)  # most likely at the same address
        (described,) = logged(tmp_path, "audit.finished")[0]["unattributed"]
        assert f"{address:#x}" in described


def test_a_block_that_native_code_frees_after_the_commit_is_refused_in_time(run):
    @run()
    def _(me):
        out, address = ones(), torch.cuda.caching_allocator_alloc(4096)
        launches.double(address, out.data_ptr())
        with session(me) as boot, boot.capture("step") as graph:
            launches.double(address, out.data_ptr())
        with mock.patch.object(changes, "_BLOCKS_LIFETIME", 0):
            graph.replay()
            torch.cuda.caching_allocator_delete(address)
            with pytest.raises(StaleGraph, match=r"4096 bytes .*freed"):
                for _ in range(references.UNCHECKED_REPLAYS + 1):
                    graph.replay()
        boot.close()


def test_a_tensor_that_only_wraps_an_address_does_not_hide_its_loss(run):
    @run()
    def _(me):
        address = int(call(cu.cuMemAlloc, 1024))
        interface = {"shape": (256,), "typestr": "<f4", "data": (address, False), "version": 3}
        alias = torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface))
        with session(me) as boot, boot.capture("step"):
            alias.zero_()
        assert (alias.data_ptr(), boot.verify()) == (address, [])
        call(cu.cuMemFree, address)
        assert [(f.kind, f.is_proven) for f in boot.verify()] == [("freed", True)]
        boot.close()


def test_free_space_in_a_mempool_is_valid_while_the_pool_lives(run):
    @run()
    def _(me):
        pool = torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(pool):
            address = ones().data_ptr()
        with session(me) as boot, boot.capture("step"):
            call(cu.cuMemsetD32Async, address, 0, 8, torch.cuda.current_stream().cuda_stream)
        assert (boot.state, boot.verify()) == ("committed", [])
        del pool
        torch.cuda.empty_cache()
        assert kinds(boot.verify()) == ["freed"]
        boot.close()


def test_a_word_that_may_only_be_a_number_is_refused_like_a_pointer(run, tmp_path):
    @run()
    def _(me):
        configure_logging(tmp_path)
        bystander, table = ones(), torch.zeros(4, dtype=torch.int64, device="cuda")
        address = bystander.data_ptr()
        with session(me) as boot, boot.capture("step") as graph:
            table.fill_(address)
        graph.replay()
        assert table.tolist() == [address] * 4
        bystander.resize_(1 << 20)
        with pytest.raises(StaleGraph, match="seems to point at"):
            graph.replay()
        assert [(f.kind, f.is_proven) for f in boot.verify()] == [("moved", False)]
        assert [event["level"] for event in logged(tmp_path, "audit.finding")] == ["error"]
        boot.close()


def test_an_address_that_was_free_all_along(run):
    @run()
    def _(me):
        out, gone = ones(), [ones() for _ in range(2)]
        address = max(tensor.data_ptr() for tensor in gone)
        del gone
        with session(me) as boot, boot.capture("kernel"):
            launches.double(address, out.data_ptr())
        assert [(f.kind, f.is_proven) for f in boot.verify()] == [("freed", False)]
        boot.close()
        with pytest.raises(CaptureAborted, match="memset"), session(me) as boot, boot.capture("a"):
            call(cu.cuMemsetD32Async, address, 0, 8, torch.cuda.current_stream().cuda_stream)


def test_asking_torch_about_a_pool_does_not_free_the_number_that_names_it(run):
    @run()
    def _(me):
        pool = (int("100000"), 0)
        spares = [pool[0]] * 10
        before = sys.getrefcount(spares[0])
        found = Blocks(pool).all
        after = sys.getrefcount(spares[0])
        assert found == [] and after >= before


CACHED_SCRATCH = {"TORCH_CUBLAS_WORKSPACE_CACHE": "1"}
"""From torch 2.15, each call has scratch of its own unless this is set."""


class FreesScratchOnReset(torch.cuda.CUDAGraph):
    """Does on every release of torch what graphs do by themselves from 2.12."""

    def reset(self):
        super().reset()
        torch._C._cuda_clearCublasWorkspaces()


class Matmuls:
    """Products so deep that cuBLAS splits them, and so writes to its scratch."""

    def __init__(self, *, warm):
        self.a = torch.randn(16, 1 << 16, device="cuda", dtype=torch.bfloat16)
        self.expected = self.a @ self.a.T
        torch._C._cuda_clearCublasWorkspaces()
        self.stream, self.outputs = torch.cuda.Stream(), {}
        if warm:  # the scratch then lies in the default pool, else in that of the first graph
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                self.a @ self.a.T

    def capture(self, name, *, fail=False):
        graph = FreesScratchOnReset()
        with torch.cuda.graph(graph, stream=self.stream):
            if fail:
                raise KeyError(name)
            self.outputs[name] = self.a @ self.a.T
        return graph

    def scratch(self):
        blocks = (
            block
            for segment in torch.cuda.memory_snapshot()
            if segment["stream"] == self.stream.cuda_stream
            for block in segment["blocks"]
        )
        return max(blocks, key=lambda block: block["size"])

    def is_reused(self, scratch, tensors):
        return any(0 <= scratch["address"] - t.data_ptr() < t.nbytes for t in tensors)

    def canaries(self, scratch):
        torch.cuda.empty_cache()
        size = (scratch["size"],)
        return [torch.full(size, 7, dtype=torch.uint8, device="cuda") for _ in range(16)]


@pytest.mark.parametrize("warm", [True, False])
def test_a_rollback_does_not_take_the_cublas_scratch_that_another_graph_shares(run, warm):
    @run(env=CACHED_SCRATCH)
    def _(me):
        matmuls = Matmuls(warm=warm)
        with session(me) as boot:
            first = matmuls.capture("dropped")
        with session(me, "second") as second:
            kept = matmuls.capture("kept")
            scratch = matmuls.scratch()
            with CaptureSession("profile", disposable=True):
                last = matmuls.capture("dropped")
                del matmuls.outputs["dropped"]
        boot.close()
        birds = matmuls.canaries(scratch)
        kept.replay()
        assert torch.equal(matmuls.outputs["kept"], matmuls.expected) and are_intact(birds)
        assert not matmuls.is_reused(scratch, birds)
        assert second.verify() == []
        assert max(r.nbytes for r in second.resources if r.kind == "pinned") >= scratch["size"]
        second.close()
        del first, last, birds, matmuls.outputs["kept"]
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() < scratch["size"]


@pytest.mark.parametrize("fail", [True, False])
def test_rescued_scratch_survives_a_failed_capture_and_a_repeated_rollback(run, fail):
    @run(env=CACHED_SCRATCH)
    def _(me):
        matmuls = Matmuls(warm=True)
        with session(me) as boot:
            kept = matmuls.capture("kept")
            scratch, mark = matmuls.scratch(), boot.checkpoint()
            with pytest.raises(KeyError) if fail else contextlib.nullcontext():
                matmuls.outputs["graph"] = matmuls.capture("dropped", fail=fail)
                del matmuls.outputs["dropped"]
            boot.rollback(mark)
            boot.rollback(mark)
        birds = matmuls.canaries(scratch)
        assert not matmuls.is_reused(scratch, birds)
        kept.replay()
        assert torch.equal(matmuls.outputs["kept"], matmuls.expected) and boot.verify() == []
        boot.close()


@pytest.mark.parametrize("warm", [True, False])
def test_with_bare_torch_a_reset_takes_the_cublas_scratch_that_another_graph_shares(run, warm):
    @run(env=CACHED_SCRATCH)
    def _(me):
        matmuls = Matmuls(warm=warm)
        first, kept = matmuls.capture("dropped"), matmuls.capture("kept")
        scratch = matmuls.scratch()
        del matmuls.outputs["dropped"]
        first.reset()
        birds = matmuls.canaries(scratch)
        # Replay only where that harms a canary, not the context.
        assert matmuls.is_reused(scratch, birds)
        kept.replay()
        assert not are_intact(birds)


def test_cublas_scratch_that_other_code_frees_is_refused(run):
    @run(env=CACHED_SCRATCH)
    def _(me):
        matmuls = Matmuls(warm=True)
        with session(me) as boot:
            graph = matmuls.capture("kept")
        assert boot.verify() == []
        torch._C._cuda_clearCublasWorkspaces()
        with pytest.raises(StaleGraph, match="has been freed"):
            graph.replay()
        assert set(kinds(boot.verify())) == {"freed"}
        boot.close()
        del graph


@pytest.mark.parametrize("obstacle", ["node", "driver"])
def test_what_cannot_be_read_narrows_the_audit_with_one_line(run, tmp_path, obstacle):
    @run()
    def _(me):
        configure_logging(tmp_path)
        x, copy, look_up = ones(), ones(), native.function

        def as_old_driver(name, arguments):
            return look_up(name.replace("cuFuncGetParamInfo", "cuNotYetInvented"), arguments)

        if obstacle == "driver":
            native.function = as_old_driver
        with session(me) as boot:
            for label in "ab":
                with boot.capture(label) as graph:
                    copy.copy_(x.add_(1))
                    if obstacle == "node":
                        stream = torch.cuda.current_stream().cuda_stream
                        call(cu.cuStreamWriteValue32, stream, x.data_ptr(), 0, 0)
        graph.replay()
        assert copy.eq(2).all() and boot.verify() == []
        assert [r.kind for r in boot.resources].count("pinned") == 2
        boot.close()

    (event,) = logged(tmp_path, "audit.narrowed")
    assert {"node": "BATCH_MEM_OP", "driver": "too old"}[obstacle] in event["reason"]


def test_another_allocator_backend_narrows_the_audit(device):
    """In a process of its own, since torch reads the backend as it loads."""
    program = """
import torch, graphlife
x = torch.ones(256, device="cuda")
with graphlife.CaptureSession("boot") as boot, boot.capture("step") as graph:
    y = x * 2
graph.replay()
print(y.mean().item(), boot.verify(), [resource.kind for resource in boot.resources])
boot.close()
"""
    env = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    done = python("-c", program, env=env, timeout=300)
    assert done.stdout.startswith("2.0 [] ['pinned', "), done.stderr
    assert done.stderr.count("the audit") == done.stderr.count("sees only part") == 1


def test_a_stream_that_cannot_be_read_is_a_gap_and_not_a_clean_graph(run):
    @run()
    def _(me):
        stream = torch.cuda.Stream().cuda_stream
        reading = nodes.read_graph(lambda: nodes.capturing_graph(stream))
        assert reading.gaps == {"the stream was not capturing as its graph was read"}


@pytest.mark.parametrize("state", COLLECTORS)
def test_more_graphs_take_no_more_searches_of_the_heap_or_the_allocator(run, style, state):
    @run()
    def _(me):
        weights, pool = [ones() for _ in range(60)], torch.cuda.graph_pool_handle()
        inputs, kept, counts = [], [], []
        with (
            mock.patch.object(
                tensor_index, "scan_unfrozen", wraps=tensor_index.scan_unfrozen
            ) as heap,
            mock.patch.object(memory_index, "Blocks", wraps=Blocks) as listing,
            collector(state),
            session(me) as boot,
        ):
            for number, weight in enumerate(weights):
                inputs.append(ones())
                work = functools.partial(torch.mul, weight, inputs[-1])
                kept.append(capture_in(boot, style, str(number), work, pool=pool))
                counts.append((heap.call_count, listing.call_count))
        assert counts[-1] == counts[5]
        pinned = {int(r.name.split()[-1], 16) for r in boot.resources if r.kind == "pinned"}
        assert pinned == {tensor.data_ptr() for tensor in weights + inputs}
        boot.close()


def test_a_generators_state_for_each_graph_takes_no_search_of_the_heap(run):
    @run()
    def _(me):
        x, pool, counts = ones(), torch.cuda.graph_pool_handle(), []
        with (
            mock.patch.object(
                tensor_index, "scan_unfrozen", wraps=tensor_index.scan_unfrozen
            ) as heap,
            collector("off"),
            session(me) as boot,
        ):
            for number in range(12):
                graph, _ = capture_in(boot, "own", str(number), x.uniform_, pool=pool)
                counts.append(heap.call_count)
        graph.replay()
        assert counts[-1] == counts[2] and x.lt(1).all() and boot.verify() == []
        boot.close()


def test_the_second_pool_of_a_graph_lasts_as_long_as_the_graph(run):
    if not hasattr(torch.cuda.CUDAGraph, "pools"):
        pytest.skip("needs torch 2.14")

    @run()
    def _(me):
        x, out, pool = ones(), ones(), torch.cuda.MemPool()
        with session(me) as boot, boot.capture("step") as graph, torch.cuda.use_mem_pool(pool):
            out.copy_(x * 2)
        del pool
        torch.cuda.empty_cache()
        graph.replay()
        assert out.eq(2).all() and boot.verify() == []
        boot.close()
