"""Which graphs hold which process groups, and the pools that are registered with NCCL."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from graphlife import CaptureAborted, GraphlifeError, configure_logging, nccl, shutdown
from graphlife.nccl import collectives, groups
from graphlife.testing import inject
from tests.support.helpers import (
    backend_for,
    capture_sum,
    communicator,
    logged,
    part,
    read_events,
    refused,
    session,
)


def of_kind(kind, owner):
    return [resource.name for resource in owner.resources if resource.kind == kind]


def test_the_ledger_has_the_groups_that_graphs_hold(run, device, style, tmp_path):
    @run(2, backend=backend_for(device), env={"NCCL_GRAPH_REGISTER": "0"})
    def _(me):
        configure_logging(tmp_path)
        second, unused = dist.new_group(), dist.new_group()
        dist.all_reduce(part(me), group=unused)
        with session(me) as boot:
            kept = [capture_sum(me, boot, label, style=style) for label in "ab"]
            mark = boot.checkpoint()
            kept.append(capture_sum(me, boot, "c", second, style))
            assert len(of_kind("group", boot)) == 2
            boot.rollback(mark)
        assert of_kind("group", boot) == ["group '0' of ranks [0, 1], graph registration off"]
        boot.close()

    entries = [e["serial"] for e in logged(tmp_path, "resource.recorded") if e["kind"] == "group"]
    holding = [{*event["holds"]} & {*entries} for event in logged(tmp_path, "capture.finished")]
    assert holding == [{entries[0]}, {entries[0]}, {entries[1]}]
    held = [event["groups"] for event in logged(tmp_path, "group.held")]
    assert held == [[f"group '{name}' of ranks [0, 1]"] for name in "01"]


@pytest.mark.cuda
@pytest.mark.parametrize("audit", ["on", "off"])
def test_sends_and_receives_hold_their_group(run, audit):
    @run(2, backend="nccl")
    def _(me):
        x, send = part(me), vars(dist.ProcessGroup)["send"]
        message = dist.recv if me.rank else dist.send
        message(x, 1 - me.rank)
        with session(me, audit=audit) as boot, boot.capture("message"):
            message(x, 1 - me.rank)
        assert of_kind("group", boot) == ["group '0' of ranks [0, 1], graph registration on"]
        assert vars(dist.ProcessGroup)["send"] is send
        boot.close()


@pytest.mark.cuda
@pytest.mark.skipif(not hasattr(dist, "ProcessGroupNCCL2"), reason="needs torch 2.14")
@pytest.mark.parametrize("backend", ["nccl2", "nccl-lazy"])
def test_the_new_back_ends_are_known_by_name(run, backend):
    @run(2, backend=backend)
    def _(me):
        x, reduce = part(me), communicator(me)
        message = dist.recv if me.rank else dist.send
        message(x, 1 - me.rank)
        with session(me, audit="off") as boot:
            reduce.warmup()
            graph, result = capture_sum(me, boot)
            with boot.capture("message"):
                message(x, 1 - me.rank)
            with boot.capture("neither"):
                x.add_(1)
            if hasattr(me.group._get_backend(me.device), "register_mem_pool"):
                Pool(me).register()
                assert len(of_kind("registration", boot)) == 1
        graph.replay()
        assert result.eq(2).all() and groups.unknown_backends() == []
        dist.destroy_process_group()
        assert list(boot.graphs) == ["neither"]
        shutdown()


@pytest.mark.cpu
def test_an_unknown_back_end_is_named_and_warned_of_once(run, tmp_path):
    @run()
    def _(me):
        configure_logging(tmp_path)
        assert groups.unknown_backends() == []
        dist.Backend.register_backend("novel", dist.ProcessGroupGloo, devices=["cpu", "cuda"])
        dist.Backend.register_backend("hostly", dist.ProcessGroupGloo, devices=["cpu"])
        for backend in ("novel", "hostly", "novel"):
            dist.new_group(backend=backend)
        assert groups.unknown_backends() == ["novel"]
        shutdown()

    (event,) = logged(tmp_path, "group.unknown")
    assert (event["level"], event["backend"]) == ("warning", "novel")


@pytest.mark.cpu
def test_a_capture_sees_the_groups_that_it_uses_and_no_others(run):
    """Each torch release's way to tell, on gloo."""

    @run(2)
    def _(me):
        everyone = [me.group, dist.new_group(), dist.new_group()]
        backends = {group: group._get_backend(me.device) for group in everyone}
        x, torchs = part(me), dict(vars(dist.ProcessGroup))
        with session(me, disposable=True) as boot:
            with collectives.tracking(boot._scope, backends, lambda *call: None) as used:
                dist.all_reduce(x, group=everyone[2])
                (dist.recv if me.rank else dist.send)(x, 1 - me.rank)
            assert used == [everyone[0], everyone[2]]
            dist.all_reduce(x)
            with collectives.tracking(boot._scope, backends, lambda *call: None) as used:
                dist.broadcast(x, 0, group=everyone[1])
            assert used == [everyone[1]]
        assert vars(dist.ProcessGroup) == torchs


@pytest.mark.cuda
@pytest.mark.parametrize("audit", ["on", "off"])
def test_nccl_that_torch_does_not_list_is_found_by_its_kernels(run, audit):
    @run(2)
    def _(me):
        store = dist.PrefixStore("unlisted", me.group.get_group_store())
        unlisted, x = dist.ProcessGroupNCCL(store, me.rank, 2), part(me)
        unlisted.allreduce([x]).wait()
        with session(me, audit=audit) as boot, boot.capture("sum"):
            unlisted.allreduce([x]).wait()
        assert of_kind("group", boot) == ["NCCL outside torch.distributed, graph registration on"]
        boot.close()
        unlisted.shutdown()


@pytest.mark.cuda
def test_a_graph_whose_nodes_cannot_be_read_counts_as_using_nccl(run):
    @run(2)
    def _(me):
        x = part(me)
        unreadable = mock.patch("graphlife.devices.cuda.nodes._read_nodes", side_effect=KeyError)
        with session(me, audit="off") as boot, unreadable, boot.capture("step"):
            x.add_(1)
        assert of_kind("group", boot) == ["NCCL outside torch.distributed, graph registration on"]
        boot.close()


def test_ranks_whose_registration_differs_do_not_commit(run, device):
    @run(3, backend=backend_for(device))
    def _(me):
        os.environ["NCCL_GRAPH_REGISTER"] = "0" if me.rank == 2 else "1"
        with session(me, disposable=True):
            pass  # it does not matter until a graph holds a group
        difference = "NCCL_GRAPH_REGISTER is on on rank 0 but off on rank 2"
        with pytest.raises(CaptureAborted, match=difference) as raised, session(me) as boot:
            capture_sum(me, boot)
        assert (raised.value.rank, boot.state) == (2, "rolled_back")


class Pool:
    """A pool with one buffer, and torch's own word on whether it is registered."""

    def __init__(self, me):
        self.pool, self.backend = torch.cuda.MemPool(), me.group._get_backend(me.device)
        self._torchs = self.backend.deregister_mem_pool, self.backend.register_mem_pool
        with torch.cuda.use_mem_pool(self.pool):
            self.buffer = torch.ones(1 << 20, device=me.device)

    def register(self):
        self.backend.register_mem_pool(self.pool)

    def is_registered(self):
        try:
            for call in self._torchs:
                call(self.pool)
        except RuntimeError as error:
            assert "not previously registered" in str(error)
            return False
        return True


@pytest.mark.cuda
def test_a_registration_is_undone_with_its_session(run, tmp_path):
    @run(2, backend="nccl")
    def _(me):
        configure_logging(tmp_path)
        pool, reduce = Pool(me), communicator(me)
        methods = dict(vars(dist.ProcessGroupNCCL))
        with session(me, disposable=True) as boot:
            mark = boot.checkpoint()
            pool.register()
            pool.register()
            assert pool.is_registered() and len(of_kind("registration", boot)) == 1
            boot.rollback(mark)
            assert not pool.is_registered()
            pool.register()
        assert not pool.is_registered()

        with session(me) as boot:
            pool.register()
        pool.backend.deregister_mem_pool(pool.pool)
        assert not pool.is_registered() and boot.resources == []

        with session(me) as boot:
            reduce.warmup()
            pool.register()
            with boot.capture("sum") as graph:
                dist.all_reduce(pool.buffer)
        boot.suspend()  # its memory cannot be paused, so it stays
        boot.resume()
        graph.replay()
        assert pool.buffer.eq(2).all()
        with refused("graph 'sum' of 'boot' uses it"):
            pool.backend.deregister_mem_pool(pool.pool)
        boot.close()
        assert not pool.is_registered() and vars(dist.ProcessGroupNCCL) == methods

    released = [e["kind"] for e in logged(tmp_path, "resource.released") if e["kind"] != "pinned"]
    assert released[-4:] == ["graph", "group", "registration", "channel"]
    assert not any(event["event"] == "registration.redone" for event in read_events(tmp_path, 0))


@pytest.mark.cuda
def test_a_registration_is_kept_while_it_is_needed_or_cannot_be_undone(run):
    @run(2, backend="nccl")
    def _(me):
        pool = Pool(me)
        with session(me, "first") as first:
            pool.register()
        with session(me, "second") as second, second.capture("sum"):
            dist.all_reduce(pool.buffer)
        with pytest.raises(GraphlifeError, match="graph 'sum' of 'second' still uses it"):
            first.close()
        second.close()
        with inject("release.registrations"), pytest.raises(GraphlifeError, match="injected"):
            first.close()
        assert first.state == "broken" and pool.is_registered()
        first.close()
        assert first.state == "closed" and not pool.is_registered()


@pytest.mark.cuda
def test_torchs_debugging_wrapper_hides_nothing(run):
    @run(2, backend="nccl")
    def _(me):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        dist.all_reduce(part(me), group=dist.new_group())
        assert "too late" in nccl.configure_graph_registration(pausable_pool=True).reason
        assert len(groups.nccl_backends()) == 2 and groups.unknown_backends() == []


@pytest.mark.cuda
@pytest.mark.parametrize("is_symmetric", [False, True])
def test_both_kinds_of_registration_are_undone(run, is_symmetric):
    @run(2, backend="nccl")
    def _(me):
        backend, pool = me.group._get_backend(me.device), torch.cuda.MemPool()
        with session(me, disposable=True) as boot:
            backend.register_mem_pool(pool, symm=is_symmetric)
            assert len(of_kind("registration", boot)) == 1
        with pytest.raises(RuntimeError, match="not previously registered"):
            backend.deregister_mem_pool(pool)


@pytest.mark.cuda
def test_a_pool_that_only_one_rank_registers_stops_the_commit(run):
    @run(2, backend="nccl")
    def _(me):
        pool = Pool(me)
        difference = "rank 1 has a registration on group '0'"
        with pytest.raises(CaptureAborted, match=difference), session(me):
            if me.rank == 1:
                pool.register()
        assert not pool.is_registered()
