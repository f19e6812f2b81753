"""The manual's Python examples, as they are printed. Those for b12x are in integrations/b12x."""

import types

import pytest
import torch
import torch.distributed as dist

import graphlife
from tests.support import ROOT
from tests.support.helpers import capture_in, examples, only, part, python, session, total


def test_every_page_with_examples_is_tested():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    counts = {page.stem: len(found) for page in pages if (found := examples(page))}
    assert counts == {
        "README": 1,
        "audit": 1,
        "b12x": 2,
        "communicators": 1,
        "guide": 2,
        "sleep": 1,
    }


@pytest.mark.parametrize("number", [0, 1])
def test_the_guides_programs_print_what_they_say(number, tmp_path):
    text = examples("docs/guide.md")[number]
    (program := tmp_path / "program.py").write_text(text)
    assert python(program).stdout.splitlines()[0] == text.rsplit("# ", 1)[1].strip()


def test_the_readmes_boot(run, device):
    @run(2, env=only(device))
    def _(me):
        def step(x):
            return names["reduce"].all_reduce(x)

        def capture():
            style = "foreign" if device == "cuda" else "own"
            drafts.append(capture_in(graphlife.current_session(), style, "d", lambda: step(x)))

        x, drafts, draft_manager = part(me), [], types.SimpleNamespace(capture=capture)
        names = {"tp_group": me.group, "step": step, "x": x, "draft_manager": draft_manager}
        exec(examples("README.md")[0], names)
        assert torch.equal(names["out"], total(me)[:48])
        assert len(drafts) == 1 and names["draft"].state == "closed"


def test_the_dcp_step_is_attention_over_all_keys(run, device):
    @run(2, env=only(device))
    def _(me):
        def attention(q, keys):
            scores = q.float() @ keys.T / 24
            return (scores.softmax(-1) @ keys[:, :512]).half(), scores.logsumexp(-1)

        q = part(me, (4, 16, 576), seed=1, dtype=torch.float16)
        shards = [part(me, (8, 576), rank=rank) for rank in range(2)]
        names = {"graphlife": graphlife, "dcp_group": me.group, "attention": attention, "q": q}
        names["this_ranks_keys"] = shards[me.rank]
        exec(examples("docs/communicators.md")[0], names)
        assert (names["out"] - attention(q, torch.cat(shards))[0]).abs().max() < 5e-3
        names["dcp"].close()


def test_the_audits_loop_prints_a_finding(run):
    @run()
    def _(me):
        x, printed = part(me), []
        with session(me) as boot, boot.capture("step"):
            x.add_(1)
        x.resize_(1 << 20)
        exec(examples("docs/audit.md")[0], {"boot": boot, "print": lambda *w: printed.append(w)})
        ((kind, message),) = printed
        assert kind == "moved" and "'step'" in message
        boot.close()


@pytest.mark.cuda
def test_the_sleep_and_shutdown(run_pausable):
    cycle, shutdown = examples("docs/sleep.md")[0].rsplit("\n\n", 1)

    @run_pausable(1)
    def _(me):
        from torch_memory_saver import torch_memory_saver

        x, graph = part(me), torch.cuda.CUDAGraph()
        names = {"graphlife": graphlife, "torch_memory_saver": torch_memory_saver, "graph": graph}
        names |= {"group": me.group, "step": torch.neg, "x": x}
        exec(cycle, names)
        graph.replay()
        assert torch.equal(names["out"], -x)
        exec(shutdown, names)
        assert names["boot"].state == "closed" and not dist.is_initialized()
