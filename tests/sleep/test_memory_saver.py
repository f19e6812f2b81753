"""Sleep with the real torch_memory_saver and the real NCCL."""

import contextlib
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import graphlife
from graphlife import CaptureAborted, StaleGraph, Workspace, _torch_compat, configure_logging
from graphlife.testing import assert_no_leaks, usage
from tests.support.helpers import communicator, logged, part, refused, session, total

pytestmark = pytest.mark.cuda

NCCL2_OFF = {"NCCL_LOCAL_REGISTER": "0"} if _torch_compat.is_nccl2_the_default() else {}
OFF = {"NCCL_GRAPH_REGISTER": "0", **NCCL2_OFF}
ON = {"NCCL_GRAPH_REGISTER": "1"}
LARGE = 1 << 24


def saver():
    from torch_memory_saver import torch_memory_saver

    return torch_memory_saver


def capture_pausable(work):
    graph = torch.cuda.CUDAGraph()
    with saver().cuda_graph(graph, tag="graph"):
        result = work()
    return graph, result


def summed(x):
    dist.all_reduce(x)
    return x


@contextlib.contextmanager
def asleep(boot):
    boot.suspend()
    saver().pause()
    yield
    saver().resume()
    boot.resume()


def test_the_policy_keeps_100_cycles_right_and_memory_flat(run_pausable, tmp_path):
    with mock.patch.dict(os.environ):  # as a launcher does, since nccl2 connects as it is made
        assert not graphlife.nccl.configure_graph_registration(pausable_pool=True).enabled
        inherited = {name: value for name, value in os.environ.items() if name.endswith("REGISTER")}

    @run_pausable(2, env=inherited, timeout=400)
    def _(me):
        configure_logging(tmp_path)
        reduce, scratch, x = communicator(me), Workspace("scratch"), part(me)
        with saver().region("weights", enable_cpu_backup=True):
            weight = torch.full((64,), 2.0, device=me.device)

        def step():
            padding = torch.zeros(LARGE, device=me.device)
            staged = scratch.get(64, torch.float32).copy_(x * weight + padding[:64])
            return reduce.all_reduce(staged), summed(staged * 1)

        with session(me) as boot:
            summed(x * 1)
            graph, results = capture_pausable(step)
        for cycle in range(101):
            with asleep(boot):
                assert not is_mapped(results[0]) and not is_mapped(weight)
                assert torch.equal(reduce.all_reduce(part(me)), total(me))
            x.copy_(part(me, seed=cycle))
            graph.replay()
            assert all(torch.equal(result, 2 * total(me, seed=cycle)) for result in results)
            if cycle == 0:
                baseline, resident = usage(), resident_bytes()
        assert_no_leaks(baseline)
        assert resident_bytes() - resident < 4 << 20
        assert boot.verify() == []
        boot.close()
        reduce.close()

    assert len(logged(tmp_path, "session.resumed")) == 101
    assert logged(tmp_path, "memory.lost") == []


def is_mapped(tensor):
    from graphlife.devices.cuda.memory import allocations

    return bool(allocations([tensor.data_ptr()]))


def resident_bytes():
    """The host holds the copies that are made for a sleep."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.alone
def test_100_cycles_by_the_drivers_account(run_pausable):
    @run_pausable(2, env=OFF, timeout=400)
    def _(me):
        def free():
            dist.barrier()
            found = torch.cuda.mem_get_info()[0]
            dist.barrier()
            return found

        reduce, x = communicator(me), part(me)
        with session(me) as boot:
            graph, result = capture_pausable(
                lambda: reduce.all_reduce(summed(torch.ones(LARGE, device=me.device)[:64] * x))
            )
        seen = []
        for _ in range(101):
            with asleep(boot):
                sleeping = free()
            graph.replay()
            assert torch.equal(result, 2 * total(me))
            seen.append((sleeping, free()))
        assert seen[0][0] - seen[0][1] >= 4 * LARGE
        assert set(seen[1:]) == {seen[1]}
        boot.close()


@pytest.mark.parametrize("audit", ["on", "off"])
@pytest.mark.parametrize("pausable", ["pool", "buffer"])
def test_a_pause_that_would_leave_a_stale_registration_is_an_error(run_pausable, pausable, audit):
    @run_pausable(2, env=ON)
    def _(me):
        with saver().region("buffer"):
            buffer = torch.ones(64, device=me.device)
        with session(me, audit=audit) as boot:
            if pausable == "pool":
                graph, result = capture_pausable(lambda: summed(torch.ones(64, device=me.device)))
            else:
                with boot.capture("sum") as graph:
                    result = summed(buffer.fill_(1))
        with refused("holds NCCL on pausable memory.*configure_graph_registration"):
            boot.suspend()
        assert boot.state == "committed"
        graph.replay()
        assert result.eq(2).all()
        boot.close()


@pytest.mark.skipif(not hasattr(dist, "ProcessGroupNCCL2"), reason="needs torch 2.14")
def test_a_pool_that_nccl2_has_registered_rules_out_the_pause(run_pausable):
    @run_pausable(2, backend="nccl2", env={"NCCL_GRAPH_REGISTER": "0"})
    def _(me):
        with session(me) as boot:
            graph, result = capture_pausable(lambda: summed(torch.ones(64, device=me.device)))
        with refused("holds NCCL on pausable memory.*with NCCL_LOCAL_REGISTER=0"):
            boot.suspend()
        graph.replay()
        assert result.eq(2).all()
        boot.close()


def test_pausable_weights_are_no_reason_to_refuse(run_pausable):
    @run_pausable(2, env=ON)
    def _(me):
        with saver().region("weights", enable_cpu_backup=True):
            weight = torch.ones(64, device=me.device)
        with session(me) as boot, boot.capture("sum") as graph:
            result = summed(weight * 3)
        with asleep(boot):
            assert is_mapped(result) and not is_mapped(weight)
        graph.replay()
        assert result.eq(6).all()
        boot.close()


@pytest.mark.parametrize("env", [OFF, ON], ids=["off", "on"])
def test_a_pause_without_suspend_gives_errors_and_no_hang(run_pausable, env):
    @run_pausable(2, env=env)
    def _(me):
        pause = type(saver()).pause
        with session(me) as boot:
            graph, result = capture_pausable(lambda: summed(torch.ones(64, device=me.device)))
        for _ in range(2):
            torch.cuda.synchronize()
            saver().pause()
            with pytest.raises(StaleGraph, match="points at paused memory"):
                graph.replay()
            saver().resume()
            if env == ON:
                with pytest.raises(
                    StaleGraph, match=r"has new pages.*configure_graph_registration"
                ):
                    graph.replay()
            else:
                graph.replay()
                assert result.eq(2).all()
        boot.close()
        assert type(saver()).pause is pause


def test_no_rank_resumes_while_one_is_half_awake(run_pausable):
    @run_pausable(2, env=OFF)
    def _(me):
        reduce = communicator(me)
        with saver().region("weights", enable_cpu_backup=True):
            weight = part(me)
        with saver().region("training"):
            unrelated = torch.ones(64, device=me.device)
        with session(me) as boot:
            graph, result = capture_pausable(lambda: reduce.all_reduce(weight * 1))
        for late, named in (("weights", r"float32\[64\]"), ("graph", "its pool")):
            tags = {"weights", "graph"}
            boot.suspend()
            for tag in (*tags, "training"):
                saver().pause(tag)
            for tag in tags - {late} if me.rank else tags:
                saver().resume(tag)
            expected = graphlife.UsageError if me.rank else CaptureAborted
            with pytest.raises(expected, match=rf"points at paused memory \({named}"):
                boot.resume()
            assert boot.state == "suspended" and boot.verify() == []
            with pytest.raises(StaleGraph, match="it is suspended"):
                graph.replay()
            if me.rank:
                saver().resume(late)
            boot.resume()
            graph.replay()
            assert torch.equal(result, total(me)) and not is_mapped(unrelated)
            saver().resume("training")
        boot.close()


def test_a_table_in_the_pool_is_restored_and_a_loss_outside_it_is_reported(run_pausable, tmp_path):
    @run_pausable()
    def _(me):
        configure_logging(tmp_path)
        values = torch.arange(1.0, 101, device=me.device)
        with saver().region("tables"):
            outside = values * 2
        scratch = Workspace("scratch")

        def step():
            inside = torch.empty(100, device=me.device)
            return inside, inside + outside + scratch.get(100, torch.float32)

        with session(me) as boot:
            graph, (inside, result) = capture_pausable(step)
            scratch.get(100, torch.float32).fill_(1)
        inside.copy_(values)

        for _ in range(2):
            with asleep(boot):
                pass
            assert torch.equal(inside, values)
            (loss,) = boot.verify()
            assert (loss.kind, loss.nbytes, loss.is_proven) == ("lost", 400, True)
            assert "float32[100]" in loss.message and loss.graph == "foreign/0"
            outside.copy_(values * 2)
            assert boot.verify() == []
            graph.replay()
            assert torch.equal(result, values * 3 + 1)

        boot.suspend()
        saver().pause()
        saver().resume()
        inside.fill_(5)
        outside.fill_(6)  # as new weights are loaded
        boot.resume()
        assert inside.eq(5).all() and outside.eq(6).all()
        assert [(loss.kind, loss.is_proven) for loss in boot.verify()] == [("lost", False)]
        boot.close()

    assert [e["level"] for e in logged(tmp_path, "memory.lost")][:2] == ["warning", "info"]


def test_a_sleeping_process_shuts_down(run_pausable):
    @run_pausable(2, env=OFF)
    def _(me):
        reduce, x = communicator(me), part(me)
        with session(me) as boot:
            kept = capture_pausable(lambda: reduce.all_reduce(summed(x * 1)))[0]
        boot.suspend()
        saver().pause()
        graphlife.shutdown()
        assert boot.state == "closed" and not dist.is_initialized()
        assert {part["segment_pool_id"] for part in torch.cuda.memory_snapshot()} == {(0, 0)}
        saver().resume()
        assert x.sum().isfinite() and type(kept) is torch.cuda.CUDAGraph


def registered_pool(me):
    pool = torch.cuda.MemPool()
    with saver().region("buffers"), torch.cuda.use_mem_pool(pool):
        buffer = torch.ones(1 << 20, device=me.device)
    me.group._get_backend(me.device).register_mem_pool(pool)
    return pool, buffer


def test_a_pausable_pool_is_registered_again_on_its_new_pages(run_pausable, tmp_path):
    @run_pausable(2, env=OFF)
    def _(me):
        configure_logging(tmp_path)
        backend = me.group._get_backend(me.device)
        deregister = backend.deregister_mem_pool  # torch's own, which knows the truth
        with session(me) as boot:
            pool, buffer = registered_pool(me)
        for _ in range(3):
            with asleep(boot), pytest.raises(RuntimeError, match="not previously registered"):
                deregister(pool)
            assert summed(buffer.fill_(1)).eq(2).all()
        boot.close()

    assert len(logged(tmp_path, "registration.redone")) == 3
    assert len(logged(tmp_path, "registration.dropped")) == 4


def test_a_graph_on_a_pausable_registered_pool_rules_out_the_pause(run_pausable):
    @run_pausable(2, env=OFF)
    def _(me):
        with session(me) as boot:
            _, buffer = registered_pool(me)
            with boot.capture("sum"):
                summed(buffer)
        with refused("It captured the registration of pool.*outside the memory saver"):
            boot.suspend()
        boot.close()
