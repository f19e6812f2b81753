"""Which differences between two results count."""

import math

import pytest
import torch

from graphlife.parity.tolerance import Tolerance


def excess(found, expected, *noise, **options):
    tolerance = Tolerance()
    tolerance.learn(expected, *noise)
    return tolerance.excess(found, expected, **options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.complex64])
def test_one_rounding_passes_and_a_few_percent_do_not(dtype):
    expected = torch.linspace(-3, 3, 64).to(dtype)
    assert excess([expected * (1 + torch.finfo(dtype).eps)], [expected]) is None
    assert excess([expected * 1.05], [expected]) is not None


def test_sums_in_another_order_pass_where_nccl_may_reorder_them():
    parts = torch.randn(8, 4096, generator=torch.Generator().manual_seed(0)).bfloat16()
    forward, backward = ([sum(order)] for order in (parts, parts.flip(0)))
    assert Tolerance().excess(forward, backward) is not None
    assert Tolerance(may_reorder=True).excess(forward, backward) is None
    assert Tolerance(may_reorder=True).excess([sum(parts[1:])], backward) is not None


def test_huge_and_infinite_elements_hide_no_error_in_the_others():
    expected = torch.tensor([1.0, 2.0, 3.0, -1e30, -math.inf, math.nan, 0.0])
    assert excess([expected.clone().index_fill_(0, torch.tensor(6), -0.0)], [expected]) is None
    for position, value in [(1, 2.1), (1, math.nan), (4, 0.0), (5, 0.0), (6, 0.1)]:
        found = expected.clone()
        found[position] = value
        assert f"at [{position}]" in excess([found], [expected])[1]


def test_whole_numbers_must_be_equal_unless_floats_beside_them_are_noisy():
    logits, tokens = torch.tensor([1.0, 2.0]), torch.tensor([7, 8])
    assert excess([logits, tokens + 1], [logits, tokens]) == (1, "is 8 at [0], not 7")
    assert excess([logits, tokens + 1], [logits, tokens], [logits + 1e-5, tokens]) is None


def test_another_shape_or_number_of_tensors_differs():
    x = torch.ones(2)
    assert excess([x], [x[:1]]) == (0, "is float32[2], not float32[1]")
    assert excess([x], [x, x]) is not None


def test_eight_bit_floats_and_scalars_are_compared():
    one, two = (torch.tensor(value).to(torch.float8_e4m3fn) for value in (1.0, 2.0))
    assert excess([two], [one]) == (0, "is 2, not 1")
