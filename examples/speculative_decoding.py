"""Speculative decoding of a Llama-family model over several ranks, with target and draft graphs.

The draft is the model itself with some layers skipped. The tokens are checked against
transformers' greedy decoding, and the exit status says whether they match.
"""

import argparse
import contextlib
import functools
import sys

import torch
import transformers
from sharded_llama import ShardedLlama, unsupported

import graphlife

GUESSES = 3


class Stage:
    """The target or the draft: a cache, and a graph for each number of tokens that it is fed."""

    def __init__(self, name: str, model: ShardedLlama, layers: list[int], sizes: range) -> None:
        self.tokens = torch.zeros(max(sizes), dtype=torch.long, device=model.slots.device)
        self.positions = torch.arange(max(sizes), device=model.slots.device)
        self.known = 0  # how many leading tokens the cache holds
        cache = model.new_cache(layers)  # it is no state, since writing a slot twice does no harm

        def step(tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
            return model(tokens, positions, cache)

        with graphlife.CaptureSession(name) as session:
            self.decode = session.runner("decode", step, self.tokens, self.positions, sizes=sizes)

    def predict(self, sequence: list[int]) -> list[int]:
        """The next token after each token of ``sequence`` that the cache does not hold yet."""
        predicted = []
        while self.known < len(sequence):
            chunk = sequence[self.known : self.known + len(self.tokens)]
            self.tokens[: len(chunk)] = torch.tensor(chunk)
            self.positions.copy_(torch.arange(self.known, self.known + len(self.tokens)))
            predicted += self.decode(len(chunk)).tolist()
            self.known += len(chunk)
        return predicted


def speculate(
    target: Stage, draft: Stage, prompt: list[int], count: int, stops: set[int]
) -> tuple[list[int], int]:
    """Up to ``count`` new tokens, and how many rounds they took."""
    sequence, rounds = list(prompt), 0
    while True:
        guessed = list(sequence)
        for _ in range(GUESSES):
            guessed.append(draft.predict(guessed)[-1])
        verdicts = target.predict(guessed)[-GUESSES - 1 :]
        rounds += 1
        for verdict in verdicts:
            sequence.append(verdict)
            if verdict in stops or len(sequence) == len(prompt) + count:
                return sequence[len(prompt) :], rounds
            if sequence != guessed[: len(sequence)]:
                break
        for stage in (target, draft):
            stage.known = min(stage.known, len(sequence) - 1)


def load(name: str):
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


@torch.inference_mode()
def run_rank(name: str, prompt: list[int], count: int, stops: set[int], me: graphlife.testing.Rank):
    source = load(name)
    largest = torch.empty(GUESSES + 1, source.config.hidden_size, device=me.device)
    reduce = graphlife.OneShotAllReduce(me.group, max_bytes=largest.nbytes, device=me.device)
    length = len(prompt) + count + GUESSES
    model = ShardedLlama(source, me.rank, me.world_size, me.device, length, reduce.all_reduce)
    layers = list(range(len(model.layers)))
    middle = layers[len(layers) // 6 : -len(layers) // 5]

    with graphlife.CaptureSession("boot", group=me.group, device=me.device) as boot:
        target = Stage("target", model, layers, range(1, GUESSES + 2))
        draft = Stage("draft", model, [n for n in layers if n not in middle[::4]], range(1, 3))

    with contextlib.closing(reduce), contextlib.closing(boot):
        channels = [entry.owner for entry in boot.resources if entry.kind == "channel"]
        tokens, rounds = speculate(target, draft, prompt, count, stops)
        return tokens, rounds, reduce.route(largest).backend, channels


def encode(tokenizer, text: str) -> list[int]:
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    return tokenizer(text)["input_ids"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    default_device = "cuda" if torch.cuda.device_count() else "cpu"
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", metavar="NAME_OR_FOLDER"
    )
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate, at most")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--device", choices=("cpu", "cuda"), default=default_device)
    options = parser.parse_args()

    try:
        tokenizer, reference = (
            transformers.AutoTokenizer.from_pretrained(options.model),
            load(options.model),
        )
    except (OSError, ValueError) as error:
        parser.error(f"cannot load {options.model}: {error}")
    prompt = encode(tokenizer, options.prompt)
    if not prompt or options.tokens < 1 or options.ranks < 1:
        parser.error("--prompt must not be empty, and --tokens and --ranks must be 1 or more")
    if why := unsupported(reference.config, options.ranks, len(prompt) + options.tokens + GUESSES):
        parser.error(f"cannot run {options.model}: {why}")

    ends = reference.generation_config.eos_token_id
    stops = set(ends if isinstance(ends, list) else [ends])
    job = functools.partial(run_rank, options.model, prompt, options.tokens, stops)
    results = graphlife.testing.run_ranks(job, options.ranks, device=options.device, timeout=1800)

    ids = torch.tensor([prompt], device=options.device)
    expected = (
        reference.to(options.device)
        .generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=options.tokens,
            do_sample=False,
            repetition_penalty=1.0,
        )[0, len(prompt) :]
        .tolist()
    )
    tokens, rounds, backend, channels = results[0]
    matches = all(result[0] == expected for result in results)
    print(tokenizer.decode(tokens, skip_special_tokens=True))
    print(f"\n{len(tokens)} tokens in {rounds} rounds on {options.ranks} ranks ({options.device})")
    print(f"all-reduce: {backend}; channels: {', '.join(channels) or 'none'}")
    print(f"equal to transformers' greedy tokens: {'yes' if matches else f'NO, it has {expected}'}")
    return 0 if matches else 1


if __name__ == "__main__":
    sys.exit(main())
