"""Seeded random serving: each result is right, or an error comes before a number can be used."""

import collections
import contextlib
import random

import pytest
import torch
from torch import nn

from graphlife import ChannelBroken, StaleGraph
from tests.support.helpers import communicator, kinds, session

WIDTH = 32
GRAPHS = {"target/8": (8, 1), "target/4": (4, 1), "draft/8": (8, 100)}  # rows, and a factor
EAGER = [(8, torch.float32), (5, torch.float32), (8, torch.float16), (0, torch.float32)]
UPDATES = ["copy", "copy", "undo", "drop", "assign", "data", "resize"]


class Server:
    """One rank. All values are small integers, so every sum is exact."""

    def __init__(self, me):
        self.me, self.reduce = me, communicator(me)
        self.values, self.stale = [1] * me.world_size, set()  # of every rank
        self.x = torch.ones(8, WIDTH, device=me.device)
        self.layer, self.cache = nn.Module(), {}
        self.layer.weight = self.weight(1)
        self.capture()

    def weight(self, value):
        return nn.Parameter(torch.full((WIDTH,), float(value), device=self.me.device), False)

    def step(self, rows, factor, dtype=torch.float32):
        if "one" not in self.cache:
            self.cache["one"] = torch.ones(WIDTH, device=self.me.device)
        part = self.x[:rows] * self.layer.weight[:WIDTH] * self.cache["one"] * factor
        return self.reduce.all_reduce(part.to(dtype))

    def capture(self):
        self.outputs, self.stale = {}, set()
        with session(self.me) as self.boot:
            for label, arguments in GRAPHS.items():
                self.step(*arguments)
                with self.boot.capture(label):
                    self.outputs[label] = self.step(*arguments)

    def update(self, how, ranks, value):
        layer, is_mine = self.layer, self.me.rank in ranks
        if how == "drop":
            self.cache.clear()
            return
        for rank in ranks:
            self.values[rank] = value
        self.stale |= set() if how in ("copy", "undo") else set(ranks)
        if is_mine and how == "assign":
            layer.weight = self.weight(value)
        elif is_mine and how == "data":
            layer.weight.data = self.weight(value).data
        elif is_mine and how == "undo":
            old, layer.weight = layer.weight, self.weight(value)
            layer.weight = old.fill_(value)
        elif is_mine:
            layer.weight.resize_(len(layer.weight) + 1024 * (how == "resize")).fill_(value)

    def run(self, call):
        """Returns "right", or the name of the error. A wrong number fails the test."""
        try:
            if call in GRAPHS:
                self.boot.graphs[call].replay()
                result, factor = self.outputs[call], GRAPHS[call][1]
            else:
                result, factor = self.step(call[0], 1, call[1]), 1
        except (StaleGraph, ChannelBroken) as error:
            return type(error).__name__
        if result.numel() and result.isnan().all():  # a GPU ran it after the call had returned
            assert self.me.device.type == "cuda"
            if call in GRAPHS:
                assert "broken" in kinds(self.boot.verify())
            else:
                with pytest.raises(ChannelBroken):
                    self.step(call[0], 1, call[1])
            return "ChannelBroken"
        assert result.eq(factor * sum(self.values) * self.x[0, 0]).all()
        return "right"

    def close(self):
        for resource in self.boot, self.reduce:
            with contextlib.suppress(ChannelBroken):
                resource.close()


def serve(me, seed, steps):
    """Every rank draws the same script. Returns how often each outcome came."""
    draw, server, seen = random.Random(seed), Server(me), collections.Counter()
    everyone = list(range(me.world_size))
    for _ in range(steps):
        server.x.fill_(draw.randint(1, 4))
        if (luck := draw.random()) < 0.2:
            ranks = draw.choice([everyone, draw.sample(everyone, 1)])
            server.update(draw.choice(UPDATES), ranks, draw.randint(1, 9))
            continue
        usual, odd = draw.sample(draw.choice([[*GRAPHS], [*GRAPHS], EAGER]), 2)
        stray = draw.choice(everyone) if luck > 0.92 else None
        stale = server.stale if usual in GRAPHS else set()
        call = odd if me.rank == stray else usual
        outcome = server.run(call)
        if me.rank in stale:
            assert outcome == "StaleGraph"
        elif not stale and stray is None:
            assert outcome == "right"
        elif call not in EAGER or call[0] or me.device.type == "cpu":  # no rows hold no NaN
            assert outcome == "ChannelBroken"
        seen[outcome] += 1
        if len(stale) == me.world_size:
            server.boot.close()
            server.capture()
        elif stale or stray is not None:
            server.close()  # which frees the peers that wait for a stale rank
            server = Server(me)
    server.close()
    return seen


@pytest.mark.parametrize(("world_size", "seed"), [(2, 0), (2, 1), (3, 2)])
def test_each_result_is_right_or_refused(run, world_size, seed):
    for seen in run(world_size, timeout=300)(lambda me: serve(me, seed, 200)):
        assert seen["right"] > 100 and seen["StaleGraph"] and seen["ChannelBroken"]
