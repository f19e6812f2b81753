"""The check against eager behind vLLM's HTTP server, on a GPU. Each test boots one or two."""

import concurrent.futures
import importlib.metadata
import json
import random
import re

import pytest

from tests.integrations.test_servers import MLA, named, needs, report, serving
from tests.support.engines.servers import Vllm
from tests.support.helpers import read_events

pytestmark = [pytest.mark.cuda, needs(Vllm)]

V2 = {"VLLM_USE_V2_MODEL_RUNNER": "1"}
STEPS = 5000
EAGLE = {"method": "eagle", "model": "draft", "num_speculative_tokens": 3}
MTP = {"method": "mtp", "num_speculative_tokens": 2}


def events(folder, rank, name):
    return named(read_events(folder / "events", rank), name)


def complete(server, number):
    """The same number always gives the same request. Every other one samples, with a seed."""
    choice = random.Random(number)
    prompt = choice.choices(range(1, 500), k=choice.choice([1, 2, 3, 5, 11, 40]))
    body = {"prompt": prompt, "max_tokens": choice.randint(8, 96), "ignore_eos": True}
    body |= {"temperature": number % 2, "seed": number, "return_token_ids": True}
    return json.loads(server.ask("/v1/completions", body))["choices"][0]["token_ids"]


def count_steps(server):
    counts = re.findall(r"iteration_tokens_total_count\{.*\} (\S+)", server.ask("/metrics"))
    return sum(map(float, counts))


def test_llama_with_dcp_gives_the_right_tokens_although_its_full_graphs_are_wrong(tmp_path):
    if importlib.metadata.version("vllm") != "0.26.0":
        pytest.skip("only 0.26.0 is known to capture these graphs without the context's attention")
    options = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
    with serving(Vllm, tmp_path, 2, options, V2) as server:
        assert "is off" not in "".join(re.findall("graphlife on rank .*", server.output))
    first, second = (events(tmp_path, rank, "graph.diverged") for rank in range(2))
    assert [each["graph"] for each in first] == [each["graph"] for each in second] != []
    for each in first + second:
        assert each["graph"].startswith("full/")
        assert re.search("lacks .*(AllGather|merge_attn_states)", each["explanation"])


def test_a_stale_length_in_one_graph_is_found_at_its_first_replay(tmp_path):
    from tests.support.engines import tiny

    options = {"worker_cls": "tests.support.engines.vllm_workers.WithAStaleLength"}
    with serving(Vllm, tmp_path, 1, options, V2) as server:
        answers = server.generate(tiny.PROMPTS, 200)  # long enough to meet in one batch
        starts = [answer[: tiny.TOKENS] for answer in answers]
        assert tiny.shortfall(server.reference, starts) <= tiny.TOLERANCE
        (found,) = events(tmp_path, 0, "graph.diverged")
        assert (found["session"], found["graph"], found["replay"]) == ("boot/target", "full/4", 1)
        server.process.terminate()
        assert server.survivors(60) == set()
    assert "full/4" in report(tmp_path, status=1).splitlines()[0]


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        pytest.param(1, {}, id="llama"),
        pytest.param(1, MLA | {"speculative_config": MTP}, id="mla-moe-mtp"),
        pytest.param(1, {"speculative_config": EAGLE}, id="eagle"),
        pytest.param(2, {"tensor_parallel_size": 2}, id="tp2"),
    ],
)
def test_a_healthy_server_retires_no_graph_and_gives_the_same_tokens(tmp_path, ranks, options):
    """Tokens are compared for requests that run alone, since a batch's makeup changes rounding."""
    answers, folder = {}, tmp_path / "on"
    for check in ("off", "on"):
        (tmp_path / check).mkdir()
        env = V2 | {"GRAPHLIFE_CHECK": check}
        with serving(Vllm, tmp_path / check, ranks, options, env) as server:
            answers[check] = [complete(server, number) for number in range(16)]
            with concurrent.futures.ThreadPoolExecutor(5) as pool:
                for start in range(16, 2 * STEPS, 20) if check == "on" else ():
                    list(pool.map(complete, [server] * 20, range(start, start + 20)))
                    if (steps := count_steps(server)) >= STEPS:
                        break
    assert steps >= STEPS and answers["on"] == answers["off"]
    drafts = {"boot/draft-prefill", "boot/draft-decode"} if "speculative_config" in options else ()
    for rank in range(ranks):
        assert events(folder, rank, "graph.diverged") + events(folder, rank, "check.skipped") == []
        checked = events(folder, rank, "graph.checked")
        assert {each["session"] for each in checked} == {"boot/target", *drafts}
        assert {each["graph"].partition("/")[0] for each in checked} == {"full", "piecewise"}
        assert events(tmp_path / "off", rank, "graph.checked") == []
