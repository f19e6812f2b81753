"""A CPU graph, like a CUDA graph, is of no use once memory that it points at has moved."""

import pytest
import torch

from graphlife import CaptureSession, StaleGraph


def shrink_in_place(tensor):
    tensor.untyped_storage().resize_(0)
    tensor.untyped_storage().resize_(2)


MOVES = {
    "resize_": lambda tensor: tensor.resize_(1 << 16),
    "out": lambda tensor: torch.ones(1 << 16, out=tensor.resize_(0)),
    "freed": lambda tensor: tensor.untyped_storage().resize_(0),
    "shrunk": shrink_in_place,
    "shared": lambda tensor: tensor.share_memory_(),
}


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize(
    ("which", "named"),
    [
        (0, r"aten.mul.Tensor uses float32\[4\]"),
        (1, r"aten.sum.default uses float32\[\]"),
        (2, "add.out"),
    ],
    ids=["input", "output", "out"],
)
def test_a_replay_is_refused_once_a_storage_has_moved(move, which, named):
    x, out = torch.ones(4), torch.empty(0)
    with CaptureSession("boot", device="cpu", audit="off") as boot, boot.capture("step") as graph:
        y = (x * 2).sum()
        torch.add(x, 1, out=out)
    graph.replay()
    assert (y.item(), out.tolist()) == (8, [2] * 4)
    MOVES[move]((x, y, out)[which])
    for _ in range(2):
        with pytest.raises(StaleGraph, match=f"graph 'step' of 'boot' cannot replay: .*{named}"):
            graph.replay()
    boot.close()


@pytest.mark.parametrize("move", ["resize_", "freed"])
def test_an_input_that_moves_during_the_capture_is_stale_too(move):
    x = torch.ones(4)
    with CaptureSession("boot", device="cpu", audit="off") as boot, boot.capture("step") as graph:
        x.add_(1)
        MOVES[move](x)
    with pytest.raises(StaleGraph, match=r"aten.add_.Tensor uses float32\[4\]"):
        graph.replay()
    boot.close()


def test_a_graph_may_grow_what_it_has_made():
    x = torch.ones(4)
    with CaptureSession("boot", device="cpu") as boot, boot.capture("step") as graph:
        y = x * 2
        y.resize_(64)[4:] = 3
    graph.replay()
    assert y.tolist() == [2] * 4 + [3] * 60
    boot.close()
