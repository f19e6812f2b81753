"""Memory that moves or is replaced after the commit is refused at the next replay."""

import copy
import functools
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

from graphlife import CaptureAborted, StaleGraph, configure_logging
from graphlife.audit import buffers, heap, references
from tests.support.helpers import are_intact, canaries, capture_in, kinds, logged, session

WIDTH = 16


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH))
        self.register_buffer("shift", torch.randn(WIDTH))

    def forward(self, x):
        return (x @ self.weight + self.shift) * self.scale


class Model(nn.Module):
    def __init__(self, device, layers=2):
        super().__init__()
        self.layers = nn.Sequential(*(Layer() for _ in range(layers)))
        self.to(device).requires_grad_(False)
        for layer in self.layers:
            layer.scale = torch.full((WIDTH,), 0.25, device=device)

    def forward(self, x):
        return self.layers(x)


def captured(me, style="own", **options):
    model, x = Model(me.device), torch.randn(4, WIDTH, device=me.device)
    model(x)
    with session(me, **options) as boot:
        graph, y = capture_in(boot, style, "step", lambda: model(x))

    def replay():
        graph.replay()
        return y

    torch.testing.assert_close(replay(), model(x))
    return boot, model, x, replay


def other(tensor):
    return nn.Parameter(torch.randn_like(tensor), requires_grad=False)


def delete_and_set(model, layer):
    new = other(layer.weight)
    del layer.weight
    layer.weight = new


def load(model, layer):
    model.load_state_dict({"layers.0.weight": other(layer.weight)}, strict=False, assign=True)


def delete_and_derive(model, layer):
    new = layer.scale * 2
    del layer.scale
    layer.scale = new


CHANGES = {  # what the program does, the name in the error, and what that says of it
    "assigned": (lambda m, a: setattr(a, "weight", other(a.weight)), "weight", "replaced"),
    "data": (lambda m, a: setattr(a.weight, "data", other(a.weight).data), "weight", "replaced"),
    "transposed": (lambda m, a: setattr(a.weight, "data", a.weight.data.t()), "weight", "replaced"),
    "set_": (lambda m, a: a.weight.set_(other(a.weight)), "weight", "replaced"),
    "swapped": (lambda m, a: torch.utils.swap_tensors(a.weight, other(a.weight)), "weight", "repl"),
    "registered": (lambda m, a: a.register_parameter("weight", other(a.weight)), "weight", "repl"),
    "deleted and set": (delete_and_set, "weight", "replaced"),
    "None": (lambda m, a: setattr(a, "weight", None), "weight", "replaced"),
    "loaded": (load, "weight", "replaced"),
    "buffer": (lambda m, a: setattr(a, "shift", a.shift + 1), "shift", "replaced"),
    "buffer registered": (lambda m, a: a.register_buffer("shift", a.shift + 1), "shift", "repl"),
    "converted": (lambda m, a: a.to(torch.float64), "(weight|shift)", "replaced"),
    "submodule": (lambda m, a: m.layers.__setitem__(0, Layer()), "(weight|shift)", "replaced"),
    "derived": (lambda m, a: setattr(a, "scale", a.scale * 2), "scale", "replaced"),
    "derived alike": (lambda m, a: setattr(a, "scale", a.scale.clone()), "scale", "replaced"),
    "derived in half": (lambda m, a: setattr(a, "scale", a.scale.half()), "scale", "replaced"),
    "derived anew": (delete_and_derive, "scale", "replaced"),
    "resized": (lambda m, a: a.weight.resize_(64, 64), "weight", "resized"),
    "resized by a view": (lambda m, a: a.weight.data.resize_(64, 64), "weight", "resized"),
    "resized as": (lambda m, a: a.shift.resize_as_(a.weight), "shift", "resized"),
    "freed": (lambda m, a: a.weight.untyped_storage().resize_(0), "weight", "freed"),
}


@pytest.mark.parametrize("is_held", [False, True], ids=["dropped", "held"])
def test_each_change_is_refused_at_the_next_replay_by_name(run, style, is_held):
    @run()
    def _(me):
        for change, name, what in CHANGES.values():
            boot, model, _, replay = captured(me, style)
            held = [t.detach() for t in model.state_dict().values()] if is_held else []
            change(model, model.layers[0])
            for _ in range(2):
                with pytest.raises(StaleGraph, match=rf"at 'layers\.0\.{name}', .* {what}"):
                    replay()
            assert any(finding.is_stale for finding in boot.verify())
            boot.close()
            del held


def undone(model, layer):
    old, layer.weight = layer.weight, other(layer.weight)
    old.copy_(layer.weight)
    layer.weight = old


HARMLESS = [
    lambda m, a: a.weight.copy_(other(a.weight)),
    lambda m, a: m.load_state_dict({k: other(v) for k, v in m.state_dict().items()}),
    lambda m, a: setattr(a, "weight", nn.Parameter(a.weight.data, requires_grad=False)),
    lambda m, a: setattr(a.weight, "data", a.weight.data),
    lambda m, a: m.to(torch.float32),
    lambda m, a: a.shift.resize_(4).resize_(WIDTH),
    lambda m, a: setattr(m, "layers", nn.Sequential(*m.layers)),
    lambda m, a: m.layers.__setitem__(1, torch.compile(m.layers[1], backend="eager")),
    lambda m, a: a.add_module(name="unused", module=nn.ReLU()),
    lambda m, a: torch.func.functional_call(a, {"weight": other(a.weight)}, a.shift),
    lambda m, a: (copy.deepcopy(m).double(), pickle.loads(pickle.dumps(m))),
    undone,
]


def test_what_leaves_the_graph_right_is_not_refused(run, style):
    @run()
    def _(me):
        for change in HARMLESS:
            boot, model, x, replay = captured(me, style)
            change(model, model.layers[0])
            torch.testing.assert_close(replay(), model(x))
            assert not any(finding.is_stale for finding in boot.verify())
            model.layers[0].weight = other(model.layers[0].weight)
            with pytest.raises(StaleGraph, match=r"'layers\.0\.weight'"):
                replay()
            boot.close()


def test_a_graph_replays_again_once_its_weight_is_back(run):
    @run()
    def _(me):
        boot, model, x, replay = captured(me)
        layer, expected = model.layers[1], model(x)
        old, layer.weight = layer.weight, other(layer.weight)
        with pytest.raises(StaleGraph, match=r"'layers\.1\.weight'"):
            replay()
        layer.weight = old
        torch.testing.assert_close(replay(), expected)
        assert boot.verify() == []
        boot.close()


@pytest.mark.cuda
@pytest.mark.parametrize("how", ["assigned", "data"])
def test_a_replaced_weight_is_freed_at_once(run, how):
    @run()
    def _(me):
        boot, model, _, replay = captured(me)
        old = weakref.ref(model.layers[0].weight.untyped_storage())
        CHANGES[how][0](model, model.layers[0])
        assert old() is None
        with pytest.raises(StaleGraph, match="replaced"):
            replay()
        boot.close()


def test_a_modules_cache_may_be_dropped_regrown_or_made_again_but_not_changed(run):
    @run()
    def _(me):
        boot, model, x, replay = captured(me)
        layer, expected = model.layers[0], model(x)
        for value in (None, torch.ones(64), torch.full((WIDTH,), 0.25)):
            layer.scale = None if value is None else value.to(me.device)
            birds = canaries(x[0])
            torch.testing.assert_close(replay(), expected)
            assert are_intact(birds) and kinds(boot.verify()) == ["orphaned"]
        layer.scale = layer.scale * 2
        with pytest.raises(StaleGraph, match=r"'layers\.0\.scale'"):
            replay()
        boot.close()


def test_an_attribute_that_the_step_itself_rebinds_is_no_weight(run):
    class Remembers(nn.Module):
        def forward(self, x):
            self.last = x
            return x * 2

    @run()
    def _(me):
        model, x = Remembers(), torch.ones(8, device=me.device)
        with session(me) as boot:
            graph, y = capture_in(boot, "own", "step", lambda: model(x))
        model(x + 1)
        graph.replay()
        assert y.eq(2).all() and boot.verify() == []
        boot.close()


def test_a_plain_attribute_that_is_loaded_in_the_session_is_a_weight(run):
    @run()
    def _(me):
        model, x = Model(me.device), torch.ones(4, WIDTH, device=me.device)
        with session(me) as boot:
            model.layers[0].scale = model.layers[0].scale * 2
            model(x)
            graph, _ = capture_in(boot, "own", "step", lambda: model(x))
        model.layers[0].scale = model.layers[0].scale * 2
        with pytest.raises(StaleGraph, match=r"'layers\.0\.scale'"):
            graph.replay()
        boot.close()


def test_a_submodule_that_leaves_its_dictionary_is_refused(run):
    @run()
    def _(me):
        heads, x = nn.ModuleDict({"a": Model(me.device)}), torch.ones(4, WIDTH, device=me.device)
        heads["a"](x)
        with session(me) as boot:
            graph, _ = capture_in(boot, "own", "step", lambda: heads["a"](x))
        heads.pop("a")
        with pytest.raises(StaleGraph, match=r"'a\.layers\.0\.shift'"):
            graph.replay()
        boot.close()


@pytest.mark.parametrize("how", ["assigned", "derived"])
def test_a_weight_that_one_rank_replaces_between_captures_aborts_the_commit_on_all(run, how):
    @run(2)
    def _(me):
        model, x = Model(me.device), torch.ones(4, WIDTH, device=me.device)
        refusal = pytest.raises(CaptureAborted, match=r"on rank 1, graph 'a'.*'layers\.0\.")
        with refusal, session(me) as boot:
            model(x)
            capture_in(boot, "own", "a", lambda: model(x).shape)
            if me.rank == 1:
                CHANGES[how][0](model, model.layers[0])
            capture_in(boot, "own", "b", lambda: model(x).shape)


def test_a_graph_of_the_old_weight_that_is_captured_after_the_change_is_right(run):
    @run()
    def _(me):
        stale, model, x, replay = captured(me)
        old, model.layers[0].weight = model.layers[0].weight, other(model.layers[0].weight)
        with session(me, "reference") as reference:
            graph, y = capture_in(reference, "own", "step", functools.partial(torch.mm, x, old))
        expected = x @ old
        del old
        birds = canaries(model.layers[0].weight)
        graph.replay()
        torch.testing.assert_close(y, expected)
        with pytest.raises(StaleGraph):
            replay()
        assert are_intact(birds)
        stale.close(), reference.close()


def test_a_matmuls_weight_that_moves_in_a_suspension_is_refused(run):
    @run()
    def _(me):
        boot, model, _, replay = captured(me)
        boot.suspend()
        model.layers[0].weight.resize_(512, 512)
        boot.resume()
        with pytest.raises(StaleGraph, match=r"'layers\.0\.weight'.*has moved"):
            replay()
        boot.close()


def test_an_input_of_cat_that_is_resized_stops_the_commit(run):
    @run()
    def _(me):
        parts = [torch.ones(256, device=me.device) for _ in range(3)]
        with pytest.raises(CaptureAborted, match="has moved"), session(me) as boot:
            capture_in(boot, "own", "step", lambda: torch.cat(parts).shape)
            parts[1].resize_(1 << 16)


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_a_resize_by_native_code_is_refused_too(run):
    @run()
    def _(me):
        boot, model, _, replay = captured(me)
        torch.ones(4096, device=me.device, out=model.layers[0].shift)
        with pytest.raises(StaleGraph, match=r"float32\[16\]"):
            for _ in range(references.UNCHECKED_REPLAYS + 1):
                replay()
        boot.close()


@pytest.mark.cuda
def test_a_resized_output_is_refused(run):
    @run()
    def _(me):
        boot, _, _, replay = captured(me)
        replay().resize_(1 << 16)
        with pytest.raises(StaleGraph, match=r"its output float32\[4, 16\]"):
            replay()
        boot.close()


def test_healthy_replays_do_not_scan(run):
    @run()
    def _(me):
        boot, model, _, replay = captured(me)
        with mock.patch.object(buffers, "address_of", wraps=buffers.address_of) as look:
            for _ in range(references.UNCHECKED_REPLAYS):
                model.layers[0].weight.add_(1)
                model.note = torch.empty(0).resize_(8)
                replay()
        assert look.call_count == 0
        boot.close()


def test_a_whole_update_is_one_summary_and_one_search(run, tmp_path):
    @run()
    def _(me):
        configure_logging(tmp_path)
        model, x = Model(me.device, layers=12), torch.ones(4, WIDTH, device=me.device)
        model(x)
        with session(me) as boot:
            graphs = [capture_in(boot, "own", str(n), lambda: model(x))[0] for n in range(5)]
        for layer in model.layers:
            layer.weight = other(layer.weight)
        with mock.patch.object(heap, "instances_of", wraps=heap.instances_of) as search:
            for graph in graphs:
                with pytest.raises(StaleGraph, match=r"verify\(\) lists 11 more"):
                    graph.replay()
            assert len(boot.verify()) == 60
        assert search.call_count == 1
        boot.close()

    (event,) = logged(tmp_path, "audit.finding")
    assert (event["level"], event["labels"], event["buffers"]) == ("error", [*"01234"], 12)
    assert "buffers: 12, graphs: 5" in event["message"]


def test_frozen_objects_are_searched_and_no_others_are_frozen(run):
    @run()
    def _(me):
        model, x = Model(me.device), torch.ones(4, WIDTH, device=me.device)
        model(x)
        gc.freeze()
        newer = Layer()
        newer.cycle, alive = [newer], weakref.ref(newer)
        with session(me) as boot:
            graph, _ = capture_in(boot, "own", "step", lambda: model(x))
        model.layers[1].weight = other(model.layers[1].weight)
        with pytest.raises(StaleGraph, match=r"'layers\.1\.weight'"):
            graph.replay()
        boot.close()
        del newer
        gc.collect()
        assert alive() is None
        assert not any(each is model for each in gc.get_objects())


def test_a_tensor_inside_a_subclass_is_followed(run):
    @run()
    def _(me):
        from torch.testing._internal.two_tensor import TwoTensor

        def pair():
            return TwoTensor(*(torch.randn(8, device=me.device) for _ in range(2)))

        model = nn.Module()
        model.register_buffer("packed", pair())
        with session(me) as boot:
            graph, _ = capture_in(boot, "own", "step", lambda: model.packed.a * 2)
        model.packed = pair()
        with pytest.raises(StaleGraph, match=r"'packed\.a'"):
            graph.replay()
        boot.close()


@pytest.mark.cpu
def test_torch_is_as_it_was_once_the_graphs_are_gone_and_compiles_alike_meanwhile(run):
    @run(timeout=300)
    @torch.no_grad()
    def _(me):
        from torch._dynamo.testing import CompileCounter

        traces_to = torch.__version__ >= "2.13"

        def step(layer, x):
            layer.last = x * 2
            layer.shift = layer.shift + 1
            layer.scale.data = x[0] * 3
            return (layer.to(x.dtype) if traces_to else layer)(x)

        def frames():
            torch._dynamo.reset()
            counter, layer = CompileCounter(), Model("cpu").layers[0]
            for _ in range(2):
                torch.compile(step, backend=counter, fullgraph=True)(layer, torch.ones(4, WIDTH))
            return counter.frame_count, counter.op_count

        owners = nn.Module, torch.Tensor, torch.UntypedStorage
        expected = frames()
        before = [dict(vars(owner)) for owner in owners]
        boot, *_ = captured(me)
        assert frames() == expected
        nn.LazyLinear(2)(torch.ones(3))
        boot.close()
        assert all(
            vars(o)[k] is v for o, b in zip(owners, before, strict=True) for k, v in b.items()
        )
        assert "resize_" not in vars(torch.Tensor)
