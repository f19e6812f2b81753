"""The manual's examples, as they are printed, and its links. b12x's examples are with its tests."""

import os
import re
import sysconfig
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import graphlife
from tests.support import ROOT
from tests.support.helpers import capture_in, command, examples, only, part, python, session, total

PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]


def test_every_link_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    broken = [
        (page.name, path, anchor)
        for page in PAGES
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
        if not (target := page.parent / (path or page.name)).exists()
        or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_one_table_has_every_variable():
    sources = [*Path(graphlife.__file__).parent.rglob("*.py"), *ROOT.glob("integrations/*/*.py")]
    read = {name for file in sources for name in re.findall(r'"(GRAPHLIFE\w*)"', file.read_text())}
    listed = re.findall(r"^\| `(GRAPHLIFE\w*)`", (ROOT / "docs/settings.md").read_text(), re.M)
    assert sorted(listed) == sorted(read)


def test_every_page_with_examples_is_tested():
    counts = {page.stem: len(found) for page in PAGES if (found := examples(page))}
    assert counts == {
        "README": 1,
        "audit": 1,
        "b12x": 2,
        "communicators": 1,
        "sleep": 1,
        "tutorial": 5,
    }


@pytest.mark.parametrize("number", range(5))
def test_the_tutorials_programs_print_what_they_say(device, number, tmp_path):
    text = examples("docs/tutorial.md")[number]
    (program := tmp_path / "program.py").write_text(text)
    assert python(program, env=only(device)).stdout == text.rsplit("# ", 1)[1]


def test_the_tutorials_commands_name_the_frozen_number(tmp_path):
    (tmp_path / "frozen.py").write_text(examples("docs/tutorial.md")[1])
    (script,) = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S)
    env = only("cpu") | {"PATH": f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"}
    done = command("sh", "-ec", script, cwd=tmp_path, env=env, status=1)
    assert re.search(r"^DIVERGED: .* Why: .* 2.* 3|^DIVERGED: .* Why: .* 3.* 2", done.stdout, re.M)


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
