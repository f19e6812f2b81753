"""``graphlife demo``: three transactions and a decode, told from what the ranks observed."""

import argparse
import collections
import contextlib
import logging

import attrs
import torch
from rich.console import Console
from rich.table import Table

from graphlife._session import CaptureSession
from graphlife.cli import common
from graphlife.cli.decoder import LAYERS, WINDOW, Decoder
from graphlife.comm.all_reduce import OneShotAllReduce
from graphlife.core.errors import CaptureAborted, summarize
from graphlife.core.ledger import ResourceInfo, live_resources
from graphlife.report import fmt
from graphlife.testing import Rank, run_ranks

_PROMPT = [1, 2, 3, 4]
_GUESSES = 3


class _PlannedFailure(RuntimeError):
    pass


@attrs.frozen
class _Act:
    """One transaction, as one rank saw it."""

    state: str
    taken: list[ResourceInfo]
    kept: list[ResourceInfo]
    error: str = ""


@attrs.frozen
class _Story:
    acts: list[_Act]
    route: str
    tokens: list[int]
    expected: list[int]
    target_replays: int


class _Runner:
    def __init__(self, me: Rank) -> None:
        self.me = me
        self.reduce = OneShotAllReduce(me.group, device=me.device)
        self.model = Decoder(me.rank, me.world_size, me.device, self.reduce.all_reduce)
        self.window = torch.zeros(WINDOW, dtype=torch.long, device=me.device)
        self.sessions: dict[str, CaptureSession] = {}
        self.predictions: dict[str, torch.Tensor] = {}

    def transact(self, name: str, *, disposable: bool = False, fail: bool = False) -> _Act:
        me, error, taken = self.me, "", []
        boot = CaptureSession(name, group=me.group, device=me.device, disposable=disposable)
        self.sessions["boot"] = boot
        try:
            with boot:
                self._capture("target", LAYERS, fail=False)
                taken = boot.resources
                self._capture("draft", LAYERS // 2, fail=fail)
                taken = boot.resources
        except (CaptureAborted, _PlannedFailure) as failure:
            error = summarize(failure)
        return _Act(boot.state, taken, live_resources(), error)

    def _capture(self, name: str, layers: int, *, fail: bool) -> None:
        with CaptureSession(name) as self.sessions[name]:
            self.sessions[name].defer("its output", lambda: self.predictions.pop(name, None))
            self.model(self.window, layers)
            with self.sessions[name].capture("decode"):
                self.predictions[name] = self.model(self.window, layers)
                if fail:
                    raise _PlannedFailure("the draft capture goes wrong on purpose")

    def predict(self, name: str, tokens: list[int]) -> list[int]:
        self.window[: len(tokens)] = torch.tensor(tokens)
        self.sessions[name].graphs["decode"].replay()
        return self.predictions[name].tolist()

    def decode(self) -> tuple[list[int], int]:
        """The draft guesses; the target keeps the guesses it agrees with, and adds a token."""
        tokens, replays = list(_PROMPT), 0
        while len(tokens) < WINDOW:
            guessed = list(tokens)
            while len(guessed) < min(len(tokens) + _GUESSES, WINDOW - 1):
                guessed.append(self.predict("draft", guessed)[len(guessed) - 1])
            verdicts, replays = self.predict("target", guessed), replays + 1
            while len(tokens) <= len(guessed) and tokens == guessed[: len(tokens)]:
                tokens.append(verdicts[len(tokens) - 1])
        return tokens, replays


def _unsharded_tokens(device: torch.device) -> list[int]:
    model = Decoder(0, 1, device, lambda x: x)
    window = torch.tensor(_PROMPT + [0] * (WINDOW - len(_PROMPT)), device=device)
    for position in range(len(_PROMPT), WINDOW):
        window[position] = model(window)[position - 1]
    return window.tolist()


def _play(me: Rank) -> _Story:
    logging.getLogger("graphlife").addHandler(logging.NullHandler())  # the story tells the error
    runner = _Runner(me)
    with contextlib.closing(runner.reduce):
        acts = [
            runner.transact("profile", disposable=True),
            runner.transact("attempt", fail=me.rank == me.world_size - 1),
            runner.transact("boot"),
        ]
        with contextlib.closing(runner.sessions["boot"]) as boot:
            tokens, replays = runner.decode()
        route = runner.reduce.route(torch.empty(1, device=me.device)).backend
    acts.append(_Act(boot.state, acts[-1].kept, live_resources()))
    return _Story(acts, route, tokens, _unsharded_tokens(me.device), replays)


_TITLES = (
    "1. A throw-away capture",
    "2. A capture in which the last rank fails, after the target has committed",
    "3. A good capture of target and draft",
    "4. Decode, then close",
)
_EXPECTED_STATES = ["rolled_back", "rolled_back", "committed", "closed"]


def describe(options: argparse.ArgumentParser) -> None:
    common.add_ranks(options, 1, "2")


@common.without_traceback
def main(chosen: argparse.Namespace) -> int:
    """Print the story, and return an exit status that says whether it ended as it must."""
    ranks, device = chosen.ranks or 2, common.device_of(chosen)
    console = Console(markup=False, highlight=False, soft_wrap=True)
    console.print(f"graphlife demo: {ranks} ranks on {device}. The tables show rank 0's ledger.")
    stories = [story for story in run_ranks(_play, ranks, device=device, timeout=600) if story]
    for number, title in enumerate(_TITLES):
        acts = [story.acts[number] for story in stories]
        console.print(f"\n{title}", style="bold")
        for rank, act in enumerate(acts):
            console.print(f"  rank {rank}: {act.state}" + (f" ({act.error})" if act.error else ""))
        console.print(_ledger(acts[0]))

    first = stories[0]
    console.print(f"\nTokens: {' '.join(map(str, first.tokens[len(_PROMPT) :]))}")
    console.print(f"They took {first.target_replays} target replays; all-reduce: {first.route}.")
    checks = {
        "all ranks decided alike": all(
            [act.state for act in story.acts] == _EXPECTED_STATES for story in stories
        ),
        "tokens equal the unsharded model's": all(s.tokens == s.expected for s in stories),
        "everything was returned": not any(s.acts[i].kept for s in stories for i in (0, 1, 3)),
    }
    for check, holds in checks.items():
        console.print(f"{'ok' if holds else 'FAILED'}: {check}", style="green" if holds else "red")
    return 0 if all(checks.values()) else 1


def _ledger(act: _Act) -> Table:
    table = Table("owner", "kind", "name", "size", "outcome", box=None, padding=(0, 0, 0, 2))
    rows = collections.defaultdict(list)
    for entry in act.taken:
        name = "" if entry.kind == "pinned" else entry.name  # one row for an owner's tensors
        rows[entry.owner, entry.kind, name, entry in act.kept].append(entry.nbytes)
    for (owner, kind, name, is_kept), sizes in rows.items():
        outcome = "kept" if is_kept else "returned"
        table.add_row(owner, kind, name or f"{len(sizes)} tensors", fmt.size(sum(sizes)), outcome)
    return table
