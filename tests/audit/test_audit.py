"""Pins and findings, which are the same on the CPU and on CUDA."""

import concurrent.futures
import gc
import sys
import threading
import types
import weakref

import pytest
import torch

from graphlife import CaptureAborted, CaptureSession, StaleGraph, UsageError, configure_logging
from graphlife.audit import tensor_index
from tests.support.collectors import COLLECTORS, collector
from tests.support.helpers import (
    are_intact,
    canaries,
    capture_foreign,
    capture_in,
    communicator,
    kinds,
    logged,
    part,
    session,
)


class Library:
    """Keeps scratch memory to itself, and resizes it at need."""

    def __init__(self, device):
        self.private_scratch = torch.zeros(256, device=device)

    def double(self, x):
        if self.private_scratch.numel() < x.numel():
            self.private_scratch.resize_(x.numel())
        return torch.mul(x, 2, out=self.private_scratch[: x.numel()]) + 0


def pins(owner):
    return [(r.owner, r.name) for r in owner.resources if r.kind == "pinned"]


def named(tensor):
    return f"float32{list(tensor.shape)} at {tensor.data_ptr():#x}"


def test_a_resized_scratch_on_one_rank_aborts_the_commit_on_all(run, style):
    @run(2)
    def errors(me):
        library, x = Library(me.device), torch.ones(4096, device=me.device)
        buffer = named(library.private_scratch)
        with pytest.raises(CaptureAborted) as raised, session(me) as boot:
            kept = [capture_in(boot, style, "A", lambda: library.double(x[:256]))]
            batch = x if me.rank == 1 else x[:128]
            library.double(batch)
            kept.append(capture_in(boot, style, "B", lambda: library.double(batch)))
        assert (boot.state, raised.value.rank) == ("rolled_back", 1)
        return str(raised.value), buffer, me.device.type

    label = "A" if style == "own" else "foreign/0"
    for text, _, device in errors:
        assert f"on rank 1, graph '{label}' of 'boot' points at 'private_scratch', " in text
        assert errors[1][1] in text and "has moved" in text
        assert ("elementwise_kernel" if device == "cuda" else "aten.mul.out") in text


@pytest.mark.cuda
def test_with_bare_torch_a_resized_scratch_lets_a_graph_write_on_others(run):
    @run()
    def _(me):
        library, x = Library("cuda"), torch.ones(4096, device="cuda")
        graph, _ = capture_foreign(lambda: library.double(x[:256]))
        library.double(x)
        birds = canaries(x[:256])
        graph.replay()
        assert not are_intact(birds)


def test_a_rebound_attribute_is_orphaned_and_its_memory_kept(run, style):
    @run()
    def _(me):
        layer = types.SimpleNamespace(weight=torch.ones(256, device=me.device))
        buffer = named(layer.weight)
        with session(me) as boot:
            graph, y = capture_in(boot, style, "step", lambda: layer.weight * 2)
        assert boot.verify() == []
        layer.weight = torch.zeros_like(layer.weight)
        birds = canaries(layer.weight)
        (found,) = boot.verify()
        assert (found.kind, found.owner, found.buffer) == ("orphaned", "boot", buffer)
        assert (found.graph, found.nbytes, found.is_proven) == (*boot.graphs, 1024, True)
        assert all(part in found.message for part in ("'boot'", found.graph, found.kernel, buffer))
        graph.replay()
        assert y.eq(2).all() and are_intact(birds)
        boot.close()


@pytest.mark.cuda
def test_with_bare_torch_a_rebound_attribute_gives_a_wrong_result(run):
    @run()
    def _(me):
        layer = types.SimpleNamespace(weight=torch.ones(256, device="cuda"))
        graph, y = capture_foreign(lambda: layer.weight * 2)
        layer.weight = torch.zeros_like(layer.weight)
        birds = canaries(layer.weight)
        graph.replay()
        assert y.eq(2 * birds[0]).all()


def test_what_counts_as_still_held(run):
    @run()
    def _(me):
        held = [torch.ones(8, device=me.device) for _ in range(4)]
        replaced = torch.nn.Parameter(held.pop(), requires_grad=False)
        buffer = named(replaced)
        with session(me) as boot:
            for name in ("target", "draft"):
                with CaptureSession(name) as owner, owner.capture("step"):
                    (sum(held) + replaced).sum()
        held[:] = held[0][2:], held[1].untyped_storage(), held[2].detach()
        replaced.data = torch.zeros_like(replaced)
        found = [(finding.kind, finding.owner, finding.buffer) for finding in boot.verify()]
        assert found == [("orphaned", f"boot/{name}", buffer) for name in ("target", "draft")]
        assert [finding.owner for finding in owner.verify()] == ["boot/draft"]
        boot.close()


def test_a_tensor_dropped_in_the_very_capture_is_kept(run, style):
    @run()
    def _(me):
        cache = {"table": torch.ones(256, device=me.device)}
        with session(me) as boot:
            graph, y = capture_in(boot, style, "step", lambda: cache.pop("table") * 2)
        birds = canaries(y)
        graph.replay()
        assert y.eq(2).all() and are_intact(birds) and kinds(boot.verify()) == ["orphaned"]
        boot.close()


def test_pins_are_listed_once_and_last_as_long_as_their_graphs(run):
    @run()
    def _(me):
        shared, late, unused = (torch.ones(4, n, device=me.device) for n in (1, 2, 3))
        first, second = ("boot", named(shared)), ("boot", named(late))
        alive = [weakref.ref(tensor.untyped_storage()) for tensor in (shared, late, unused)]
        with session(me) as boot:
            with boot.capture("a"):
                shared[1:].add_(unused.shape[0])
            mark = boot.checkpoint()
            with boot.capture("b"):
                late.add_(shared)
            assert sorted(pins(boot)) == sorted([first, second])
            assert sum(r.nbytes for r in boot.resources if r.kind == "pinned") == 48
            del shared, late, unused
            assert [ref() is not None for ref in alive] == [True, True, False]
            boot.rollback(mark)
            assert pins(boot) == [first] and alive[1]() is None
        boot.close()
        assert alive[0]() is None


def test_an_output_is_pinned_for_a_graph_of_another_pool_only(run, device):
    @run()
    def _(me):
        x = torch.ones(8, device=me.device)
        pool = torch.cuda.graph_pool_handle() if device == "cuda" else "pool"
        with session(me) as boot:
            _, y = capture_in(boot, "own", "model", lambda: x * 2, pool=pool)
            with boot.capture("same pool", pool=pool):
                y.sum()
            assert len(pins(boot)) == 1
            with boot.capture("other pool"):
                y.sum()
            assert pins(boot)[1:] == [("boot", named(y))] and boot.verify() == []
            del y
            assert [(f.kind, f.graph) for f in boot.verify()] == [("orphaned", "other pool")]
        boot.close()


def test_the_tensors_of_a_collective_are_pinned(run):
    @run(2)
    def _(me):
        reduce, x, out = communicator(me), part(me), part(me)
        with session(me) as boot, boot.capture("step"):
            reduce.all_reduce(x, out)
        assert sorted(name for _, name in pins(boot)) == sorted([named(x), named(out)])
        del out
        (found,) = boot.verify()
        assert found.kind == "orphaned" and "graphlife_all_reduce" in found.kernel
        boot.close()


@pytest.mark.parametrize("hiding", ["aged", "frozen", "swapped in"])
def test_tensors_are_found_wherever_the_collector_has_them(run, hiding):
    @run()
    def _(me):
        gc.unfreeze()  # see support/preloaded.py
        weight = torch.nn.Parameter(torch.ones(8, device=me.device), requires_grad=False)
        if hiding == "frozen":
            gc.freeze()
        with session(me) as boot:
            capture_in(boot, "own", "first", lambda: torch.zeros(1, device=me.device))
            if hiding == "aged":
                weight = weight.clone()
            gc.collect()
            if hiding == "swapped in":
                weight.data = weight.clone()
            capture_in(boot, "own", "second", lambda: weight * 2)
        assert pins(boot) == [("boot", named(weight))]
        assert (gc.get_freeze_count() > 10_000) == (hiding == "frozen")
        boot.close()


def test_a_graph_found_dangling_refuses_to_replay(run, style):
    @run()
    def _(me):
        x = torch.ones(256, device=me.device)
        with session(me) as boot:
            graph, _ = capture_in(boot, style, "step", lambda: x * 2)
        x.untyped_storage().resize_(0)
        assert kinds(boot.verify()) == ["freed"]
        for _ in range(2):
            with pytest.raises(StaleGraph, match=r"float32\[256\] at 0x.*has been freed"):
                graph.replay()
        boot.close()


@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_other_owners_graphs_are_verified_but_stop_no_commit(run, tmp_path, ending):
    @run()
    def _(me):
        configure_logging(tmp_path)
        library, x = Library(me.device), torch.ones(4096, device=me.device)
        with session(me, "old") as old:
            stale, _ = capture_in(old, "own", "step", lambda: library.double(x[:256]))
        with session(me, "new", disposable=ending == "rollback") as new:
            mark = new.checkpoint()
            library.double(x)
            if ending == "rollback":
                new.rollback(mark)
                assert len(logged(tmp_path, "audit.finding")) == 1
        with pytest.raises(StaleGraph, match="has moved"):
            stale.replay()
        assert new.verify() == []
        old.close()

    (event,) = logged(tmp_path, "audit.finding")
    assert (event["level"], event["session"], event["kind"]) == ("error", "old", "moved")


def test_a_dangling_pointer_does_not_stop_a_throw_away_capture(run):
    @run()
    def _(me):
        library, x = Library(me.device), torch.ones(4096, device=me.device)
        with session(me, disposable=True), CaptureSession("target") as target:
            capture_in(target, "own", "step", lambda: library.double(x[:256]))
            library.double(x)
            assert kinds(target.verify()) == ["moved"]


@pytest.mark.parametrize("how", ["argument", "variable"])
def test_strict_mode_checks_before_each_replay(run, style, how):
    @run(env={"GRAPHLIFE_AUDIT": "strict" if how == "variable" else "off"})
    def _(me):
        library, x = Library(me.device), torch.ones(4096, device=me.device)
        options = {"audit": "strict"} if how == "argument" else {}
        with session(me, **options) as boot, CaptureSession("target") as target:
            graph, y = capture_in(target, style, "step", lambda: library.double(x[:256]))
        graph.replay()
        graph.replay()
        assert y.eq(2).all()
        library.double(x)
        with pytest.raises(StaleGraph, match="private_scratch"):
            graph.replay()
        boot.close()


def test_the_audit_can_be_turned_off(run):
    @run()
    def _(me):
        x = torch.ones(256, device=me.device)
        with session(me, audit="off") as boot, boot.capture("step"):
            x.add_(1)
        assert (pins(boot), boot.verify()) == ([], [])
        boot.close()


def test_an_unknown_mode_is_refused(monkeypatch):
    with pytest.raises(UsageError, match="the audit of CaptureSession 'boot' is True"):
        CaptureSession("boot", audit=True)
    monkeypatch.setenv("GRAPHLIFE_AUDIT", "1")
    boot = CaptureSession("boot", device="cpu")
    with pytest.raises(UsageError, match="GRAPHLIFE_AUDIT is '1'"), boot:
        pass
    monkeypatch.delenv("GRAPHLIFE_AUDIT")
    with boot:
        pass
    assert boot.state == "committed"


def test_an_output_that_survives_in_a_local_is_reported(run, style, tmp_path):
    @run()
    def _(me):
        configure_logging(tmp_path)
        x = torch.ones(16 << 20, device=me.device)
        with session(me, "clean", disposable=True) as clean:
            graph = capture_in(clean, style, "step", lambda: x * 2)[0]
        with session(me, "profile", disposable=True) as profile:
            graph, y = capture_in(profile, style, "step", lambda: (x + 1) * 2)
        (found,) = profile.verify()
        assert (found.kind, found.buffer, found.nbytes) == ("leaked", named(y), y.nbytes)
        del y, graph
        assert profile.verify() == clean.verify() == []

    clean, leaky = logged(tmp_path, "rollback.measured")
    assert (clean["leaked"], clean["kept"], leaky["leaked"]) == (0, 0, 64 << 20)
    if "cuda" in logged(tmp_path, "session.opened")[0]["device"]:
        assert min(clean["returned"], leaky["returned"], leaky["kept"]) >= 64 << 20
    (event,) = logged(tmp_path, "audit.finding")
    assert f"{64 << 20} bytes did not come back" in event["message"]


def test_a_tensor_that_survives_in_a_traceback_is_reported(run, style):
    @run()
    def _(me):
        x = torch.ones(1024, device=me.device)

        def fail():
            hidden = x * 2
            raise KeyError(hidden.shape)

        with pytest.raises(KeyError) as raised, session(me) as boot:
            capture_in(boot, style, "step", fail)
        assert [(f.kind, f.nbytes) for f in boot.verify()] == [("leaked", x.nbytes)]
        del raised
        gc.collect()
        assert boot.verify() == []


@pytest.mark.cuda
def test_bare_torch_keeps_a_surviving_outputs_memory_without_a_word(run):
    @run()
    def _(me):
        x = torch.ones(16 << 20, device="cuda")
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        graph, y = capture_foreign(lambda: x * 2)
        graph.reset()
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() - before >= y.nbytes


def test_looking_for_tensors_keeps_none_alive():
    gc.disable()
    try:
        x = torch.ones(7)
        alive, address = weakref.ref(x), x.data_ptr()
        tensor_index.scan_young()
        tensor_index.scan_unfrozen()
        assert str(tensor_index.around(address + 27)) == named(x)
        del x
        assert alive() is None and tensor_index.at(address) is None
    finally:
        gc.enable()


@pytest.mark.cpu
@pytest.mark.parametrize("state", COLLECTORS)
def test_new_tensors_are_found_among_few_objects_and_no_garbage_is_touched(run, state):
    @run()
    def _(me):
        with collector(state):
            tensor_index.scan_unfrozen(), tensor_index.scan_frozen()
            before, kept = (gc.isenabled(), gc.get_freeze_count() > 10_000), []
            garbage = Library("cpu")
            garbage.cycle, alive = garbage, weakref.ref(garbage)
            del garbage
            for _ in range(200):
                kept += ([] for _ in range(50))
                kept.append(torch.ones(4))
                found = tensor_index.scan_young()
                if gc.isenabled() and tensor_index.has_gap():  # the collector has aged it twice
                    found += tensor_index.scan_unfrozen()
                assert kept[-1].data_ptr() in [seen.address for seen in found]
                assert len(gc.get_objects(0)) < 3000
            assert (gc.isenabled(), gc.get_freeze_count() > 10_000) == before
            assert gc.isenabled() or alive() is not None
            gc.collect()
            assert alive() is None


def test_looking_for_tensors_does_not_upset_other_threads():
    done, interval = threading.Event(), sys.getswitchinterval()

    def build_tuples():
        while not done.is_set():
            built = tuple(number for number in range(1000))
        return len(built)

    sys.setswitchinterval(1e-5)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        builder = pool.submit(build_tuples)
        try:
            for _ in range(10):
                tensor_index.scan_unfrozen()
                tensor_index.scan_young()
        finally:
            done.set()
            sys.setswitchinterval(interval)
    assert builder.result() == 1000


def test_a_loaded_weight_can_be_orphaned_too(run, tmp_path):
    @run()
    def _(me):
        torch.save(torch.ones(8), tmp_path / "weight.pt")
        weight = torch.load(tmp_path / "weight.pt", mmap=True).to(me.device)
        with session(me) as boot, boot.capture("step"):
            weight.exp()
        del weight
        assert kinds(boot.verify()) == ["orphaned"]
        boot.close()


def test_graphs_in_one_pool_each_see_the_tensors_of_their_time(run, device):
    @run()
    def _(me):
        pool = torch.cuda.graph_pool_handle() if device == "cuda" else "pool"
        cache, kept, expected = {}, torch.ones(8, device=me.device), []
        with session(me) as boot:
            for number in range(6):
                if number % 3 != 1:  # the allocator's totals are the same after each swap
                    cache["spare"] = torch.ones(8, device=me.device)
                with boot.capture(str(number), pool=pool):
                    kept.add_(1)
                    if number == 5:
                        expected = [named(cache["spare"])]
                        cache.pop("spare").add_(1)
        assert [finding.buffer for finding in boot.verify()] == expected
        assert sorted(name for _, name in pins(boot)) == sorted([named(kept), *expected])
        boot.close()


@pytest.mark.parametrize("size", ["the same", "smaller", "larger"])
def test_a_storage_that_is_freed_and_allocated_between_graphs_is_followed(run, device, size):
    @run()
    def _(me):
        pool = torch.cuda.graph_pool_handle() if device == "cuda" else "pool"
        x, shard = torch.ones(8, device=me.device), torch.ones(256, device=me.device)
        view = shard[:8]
        with session(me) as boot:
            capture_in(boot, "own", "first", lambda: x.add_(1), pool=pool)
            shard.untyped_storage().resize_(0)
            squatter = torch.ones(256, device=me.device) if size == "the same" else None
            shard.untyped_storage().resize_(
                {"the same": 1024, "smaller": 800, "larger": 2048}[size]
            )
            capture_in(boot, "own", "second", view.zero_, pool=pool)
        assert boot.verify() == [] and len(pins(boot)) == 2
        assert f"at {shard.data_ptr():#x}" in pins(boot)[1][1]
        del shard, view, squatter
        assert kinds(boot.verify()) == ["orphaned"]
        boot.close()


def test_a_storage_that_takes_the_block_of_an_offloaded_one_is_pinned(run, device):
    @run()
    def _(me):
        pool = torch.cuda.graph_pool_handle() if device == "cuda" else "pool"
        x, offloaded, loaded = (torch.ones(256, device=me.device) for _ in range(3))
        loaded.untyped_storage().resize_(0)
        with session(me) as boot:
            capture_in(boot, "own", "first", lambda: x.add_(1), pool=pool)
            offloaded.untyped_storage().resize_(0)
            loaded.untyped_storage().resize_(1024)
            capture_in(boot, "own", "second", lambda: loaded.copy_(x), pool=pool)
        assert boot.verify() == [] and pins(boot) == [("boot", named(x)), ("boot", named(loaded))]
        boot.close()


def test_a_storage_that_its_own_capture_resizes_after_use_stops_the_commit(run):
    @run()
    def _(me):
        x = torch.ones(256, device=me.device)
        with pytest.raises(CaptureAborted, match="has moved"), session(me) as boot:
            capture_in(boot, "own", "step", lambda: x.add_(1).resize_(4096).shape)


def test_odd_tensors_elsewhere_in_the_process_do_no_harm(run):
    @run()
    def _(me):
        from torch._subclasses import FakeTensorMode

        class Touchy(torch.Tensor):
            @classmethod
            def __torch_function__(cls, *args, **kwargs):
                raise AssertionError("the audit ran a subclass's code")

        x = torch.ones(2, 2, device=me.device)
        with FakeTensorMode():
            odd = [torch.ones(2, device=me.device)]
        odd += x.to_sparse(), x.to("meta"), torch.nested.as_nested_tensor([x, x[:1]])
        odd += x.clone().as_subclass(Touchy), x[:0]
        assert x.data_ptr() in [seen.address for seen in tensor_index.scan_unfrozen()]
        with session(me) as boot, boot.capture("step"):
            x.add_(1)
        x.resize_(64)
        assert kinds(boot.verify()) == ["moved"]
        boot.close()
