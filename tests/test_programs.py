"""The demo and the example, run as a user runs them."""

import pytest
import torch

from tests.support import ROOT
from tests.support.helpers import python

EXAMPLE = ROOT / "examples" / "speculative_decoding.py"


def printed(*arguments, status=0):
    done = python(*arguments, status=status)
    print(done.stdout)
    return done.stdout + done.stderr


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_demo(device, ranks):
    output = printed("-m", "graphlife", "demo", "--ranks", ranks, "--device", device)
    assert f"rank {ranks - 1} failed with" in output and "all-reduce: kernel" in output
    assert (output.count("kept"), output.count("\nok: ")) == (6, 3)


def test_the_demo_refuses_too_many_ranks():
    assert "invalid choice" in printed("-m", "graphlife", "demo", "--ranks", 9, status=2)


def check_example(*arguments):
    output = printed(EXAMPLE, *arguments)
    assert "32 tokens in" in output and "on 2 ranks" in output
    assert "all-reduce: kernel; channels: boot/target, boot/draft" in output
    assert "equal to transformers' greedy tokens: yes" in output
    return output


def test_the_example_with_real_weights():
    """Downloads SmolLM2-135M-Instruct."""
    output = check_example("--device", "cpu")
    assert "32 rounds" not in output, "the draft was never right"


@pytest.mark.cuda
def test_the_example_with_that_architecture_and_random_weights(device, tmp_path):
    import tokenizers
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        max_position_embeddings=8192,
        rms_norm_eps=1e-5,
        rope_theta=100000,
        initializer_range=1 / 24,
        tie_word_embeddings=True,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({str(n): n for n in range(config.vocab_size)}, unk_token="0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    output = check_example("--device", device, "--model", tmp_path, "--prompt", "11 222 3333 4 55")
    assert len(set(output.splitlines()[0].split())) > 8, "too dull a sequence to prove anything"
