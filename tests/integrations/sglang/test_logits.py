"""Which differences between a graph's logits and the eager step's count. It needs no SGLang."""

from types import SimpleNamespace

import pytest
import torch

from graphlife_sglang.logits import TOLERANCE, Logits


def equal_rows(replayed, eager):
    real_rows = Logits(3, TOLERANCE)
    (first,), (second,) = (
        real_rows(SimpleNamespace(next_token_logits=each)) for each in (replayed, eager)
    )
    return (first == second).all(-1).tolist()


@pytest.fixture
def logits():
    return torch.randn(4, 512, generator=torch.Generator().manual_seed(0))


def test_other_kernels_a_shift_masked_tokens_and_padded_rows_do_not_count(logits):
    logits[:, 500:] = -torch.inf
    eager = (logits + 0.05 * logits.roll(1, 0).nan_to_num(0, 0, 0) + 7)[:3]
    logits[3] = torch.nan
    assert equal_rows(logits, eager) == [True] * 3


@pytest.mark.parametrize("error", [0.3, torch.nan, torch.inf])
def test_one_wrong_row_counts(logits, error):
    replayed = logits.clone()
    replayed[1] += error * logits[3]
    assert equal_rows(replayed, logits) == [True, False, True]
