"""The gather and the merge: special values, real attention, the fallback and bad input."""

import contextlib
import math

import pytest
import torch

from graphlife import CaptureAborted, configure_logging
from tests.support import references
from tests.support.helpers import exchange, kinds, logged, refused, scheduled, schedules, session
from tests.support.references import HALVES, exercise, gather_case, merge_case, same_bits


def exchanges(me, **options):
    """One for each schedule, and one that falls back on a batch of more than one."""
    for schedule in [s for s in schedules(me) if s.shots == 1]:
        with scheduled(schedule), contextlib.closing(exchange(me, **options)) as dcp:
            yield dcp
    with contextlib.closing(exchange(me, **{**options, "max_tokens": 1})) as dcp:
        yield dcp


def test_empty_shards_are_skipped_and_all_empty_gives_zeros(run):
    @run(3)
    def _(me):
        inf, nan = math.inf, math.nan
        by_token = [
            (-inf, 2, -inf),
            (nan, inf, -1),
            (-inf, -inf, -inf),
            (nan, inf, -inf),
            (0, -inf, 0),
        ]
        lse = torch.tensor(by_token, device=me.device)[:, me.rank, None].expand(5, 6)
        out = torch.where(lse.isfinite(), me.rank + 1.0, nan).unsqueeze(-1).expand(5, 6, 16)
        for dcp in exchanges(me):
            merged, whole = dcp.lse_reduce(out.half(), lse, base="2", return_lse=True)
            assert merged.flatten(1).unique(dim=1).flatten().tolist() == [2, 3, 0, 0, 2]
            assert whole.T.tolist() == 2 * [[2, -1, -inf, -inf, 1]]


@pytest.mark.parametrize("base", ["e", "2"])
def test_sharded_attention_matches_unsharded_in_float64(run, base):
    @run(3)
    def _(me):
        torch.manual_seed(0)
        q = torch.randn(5, 6, 32).to(me.device, torch.float16)
        keys, values = (torch.randn(40, n).to(me.device, torch.float64) for n in (32, 16))
        shard, ours = slice(*(0, 31, 31, 40)[me.rank :][:2]), slice(2 * me.rank, 2 * me.rank + 2)
        nats, whole = 1 if base == "e" else math.log(2), q[:, ours].double() @ keys.T

        for dcp in exchanges(me, query_dim=32):
            scores = dcp.all_gather_heads(q[:, ours]).double() @ keys[shard].T
            out, lse = scores.softmax(-1) @ values[shard], scores.logsumexp(-1) / nats
            merged = dcp.lse_reduce(out.half(), lse.float(), base=base, return_lse=True)
            expected = whole.softmax(-1) @ values, whole.logsumexp(-1) / nats
            torch.testing.assert_close(merged[0].double(), expected[0], rtol=1e-3, atol=2e-3)
            torch.testing.assert_close(merged[1].double(), expected[1], rtol=1e-6, atol=1e-5)


def test_every_bit_pattern_is_gathered_as_it_is(run):
    """Beside itself and beside all ones, so that the Lamport sentinel turns up."""

    @run(3)
    def _(me):
        bits = torch.arange(-(2**15), 2**15, device=me.device).short()
        pairs = torch.stack([bits, bits, bits, torch.full_like(bits, -1)], dim=1).flatten()
        markers = torch.tensor([-1, -2, -3, 0], dtype=torch.int32, device=me.device)
        data = torch.cat([pairs, torch.cartesian_prod(*4 * [markers]).view(torch.int16).flatten()])
        for dcp in exchanges(me, max_tokens=data.nbytes // 2048, head_dim=1024):
            for shift, dtype in enumerate([*HALVES, torch.float8_e4m3fn, torch.float8_e5m2]):
                parts = [data.roll(2 * (rank + shift)).view(dtype) for rank in range(3)]
                parts = [part.view(-1, 2, 1024) for part in parts]
                expected = torch.cat([part.view(torch.uint8) for part in parts], dim=1).view(dtype)
                assert same_bits(dcp.all_gather_heads(parts[me.rank]), expected)


@pytest.mark.parametrize("warm", [True, False])
def test_what_the_kernels_cannot_take_falls_back_in_a_graph_too(run, device, warm, tmp_path):
    @run(2, backend="nccl" if device == "cuda" else "gloo")
    def _(me):
        configure_logging(tmp_path)
        dcp, half = exchange(me, head_dim=20, query_dim=8), torch.float16
        cases = [
            gather_case(me, (9, 2, 8), half),
            gather_case(me, (3, 2, 8), torch.float32, 1),
            gather_case(me, (3, 2, 8), torch.float8_e4m3fn, 2),
            merge_case(me, (3, 4, 20), half, "e", return_lse=True, head_major=True),
            merge_case(me, (3, 4, 20), torch.float32, "2", 1),
            gather_case(me, (8, 2, 8), half),
        ]
        inputs = [case.inputs(0) for case in cases]
        assert [dcp.route(x[0]).backend for x in inputs] == [*5 * ["fallback"], "kernel"]
        with session(me, disposable=True) as boot:
            if warm:
                dcp.warmup()
            with boot.capture("cold") as graph:
                results = [case.call(dcp, *x) for case, x in zip(cases, inputs, strict=True)]
            graph.replay()
            for case, result in zip(cases, results, strict=True):
                case.check(0, result)
            exercise(boot, dcp, cases)

    assert [event["reason"] for event in logged(tmp_path, "route.fallback")] == [
        "the batch is above max_tokens=8",
        "the all_gather_heads kernel does not take float32",
        "a head is not a multiple of 16 bytes",
        "the lse_reduce kernel does not take float32",
    ]


@pytest.mark.cpu
@pytest.mark.parametrize("world_size", [1, 9])
def test_other_world_sizes_fall_back(run, world_size):
    @run(world_size)
    def _(me):
        geometry = {"max_tokens": 4, "num_heads": 2 * world_size, "head_dim": 8, "query_dim": 16}
        with session(me, disposable=True) as boot:
            exercise(boot, exchange(me, **geometry), references.dcp_cases(me, **geometry))
            assert "channel" not in kinds(boot.resources)


def test_ranks_that_merge_in_different_bases_do_not_commit(run):
    @run(2)
    def _(me):
        dcp, inputs = exchange(me), merge_case(me, (1, 4, 16), torch.float16, "e").inputs(0)
        mismatch = pytest.raises(CaptureAborted, match=r"in base e .* in base 2")
        with mismatch, session(me) as boot, boot.capture("step"):
            dcp.lse_reduce(*inputs, base="e2"[me.rank])


def test_bad_calls(run):
    @run(2)
    def _(me):
        dcp, case = exchange(me, query_dim=24), merge_case(me, (3, 4, 16), torch.float16, "e")
        out, lse = case.inputs(0)
        q, elsewhere = out.new_zeros(3, 2, 24), "cpu" if me.device.type == "cuda" else "meta"
        with session(me, disposable=True) as boot:
            if me.rank == 0:  # alone, so anything that a refused call did would upset the vote
                for bad in (q[0], q[None], q[:, :1], q[..., :16], out):
                    with refused(r"Pass \[tokens, 2, 24\]"):
                        dcp.all_gather_heads(bad)
                for arguments, base, match in [
                    ((q, lse), "e", r"Pass \[tokens, 4, 16\]"),
                    ((out.int(), lse), "e", "Pass floats"),
                    ((out, lse.T), "e", r"Pass float32\[3, 4\]"),
                    ((out, lse.half()), "e", r"Pass float32\[3, 4\]"),
                    ((out, lse.to(elsewhere)), "e", f"lse is on {elsewhere}"),
                    ((out, None), "e", "dense tensor"),
                    ((out, lse), 2, "'e' or '2'"),
                ]:
                    with refused(match):
                        dcp.lse_reduce(*arguments, base=base)
                with refused("a q, .* or an out"):
                    dcp.route(lse)
                assert boot.resources == []
            case.check(0, dcp.lse_reduce(out, lse, base="e"))


@pytest.mark.cpu
def test_a_broken_geometry_is_refused(run):
    @run(3)
    def _(me):
        with refused("num_heads .* 32, which 3 ranks cannot share"):
            exchange(me, num_heads=32).warmup()
        for name in ("max_tokens", "num_heads", "head_dim", "query_dim"):
            with refused(f"{name} .* 0. Pass"):
                exchange(me, **{name: 0})
        with refused("Pass the same on every rank"):
            exchange(me, head_dim=8 << me.rank)
