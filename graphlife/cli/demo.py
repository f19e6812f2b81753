"""``graphlife demo``: runs three transactions and a decode, and prints what the ranks saw."""

import argparse
import collections
import contextlib
import functools
import logging

import attrs
import torch
from rich.console import Console
from rich.table import Table

from graphlife._runner import Runner
from graphlife._session import CaptureSession
from graphlife.cli import common
from graphlife.cli.decoder import LAYERS, WINDOW, Decoder
from graphlife.comm.all_reduce import OneShotAllReduce
from graphlife.core.errors import CaptureAborted, summarize
from graphlife.core.ledger import ResourceInfo, live_resources
from graphlife.report import fmt
from graphlife.testing import Rank, run_ranks

_PROMPT = [1, 2, 3, 4]
_DRAFT_TOKENS = 3


class _PlannedFailure(RuntimeError):
    pass


@attrs.frozen
class _Outcome:
    """One transaction, as one rank saw it."""

    state: str
    recorded: list[ResourceInfo]
    kept: list[ResourceInfo]
    error: str = ""


@attrs.frozen
class _RankResult:
    outcomes: list[_Outcome]
    route: str
    tokens: list[int]
    expected: list[int]
    target_replays: int
    has_all_graphs: bool


class _Worker:
    def __init__(self, me: Rank) -> None:
        self.me = me
        self.reduce = OneShotAllReduce(me.group, device=me.device)
        self.model = Decoder(me.rank, me.world_size, me.device, self.reduce.all_reduce)
        self.window = torch.zeros(WINDOW, dtype=torch.long, device=me.device)
        self.boot: CaptureSession
        self.runners: dict[str, Runner[torch.Tensor]] = {}

    def transact(self, name: str, *, disposable: bool = False, fail: bool = False) -> _Outcome:
        me, error, recorded = self.me, "", []
        boot = CaptureSession(name, group=me.group, device=me.device, disposable=disposable)
        self.boot = boot
        try:
            with boot:
                self._capture("target", LAYERS, fail=False)
                recorded = boot.resources
                self._capture("draft", LAYERS // 2, fail=fail)
                recorded = boot.resources
        except (CaptureAborted, _PlannedFailure) as failure:
            error = summarize(failure)
        return _Outcome(boot.state, recorded, live_resources(), error)

    def _capture(self, name: str, layers: int, *, fail: bool) -> None:
        step = functools.partial(self.model, layers=layers)
        with CaptureSession(name) as session:
            self.runners[name] = session.runner("decode", step, self.window)
            if fail:
                raise _PlannedFailure("the draft's session goes wrong on purpose")

    def predict(self, name: str, tokens: list[int]) -> list[int]:
        self.window[: len(tokens)] = torch.tensor(tokens)
        return self.runners[name]().tolist()

    def decode(self) -> tuple[list[int], int]:
        """Decode speculatively: the target keeps the draft tokens it agrees with, and adds one."""
        tokens, replays = list(_PROMPT), 0
        while len(tokens) < WINDOW:
            drafted = list(tokens)
            while len(drafted) < min(len(tokens) + _DRAFT_TOKENS, WINDOW - 1):
                drafted.append(self.predict("draft", drafted)[len(drafted) - 1])
            targets, replays = self.predict("target", drafted), replays + 1
            while len(tokens) <= len(drafted) and tokens == drafted[: len(tokens)]:
                tokens.append(targets[len(tokens) - 1])
        return tokens, replays


def _unsharded_tokens(device: torch.device) -> list[int]:
    model = Decoder(0, 1, device, lambda x: x)
    window = torch.tensor(_PROMPT + [0] * (WINDOW - len(_PROMPT)), device=device)
    for position in range(len(_PROMPT), WINDOW):
        window[position] = model(window)[position - 1]
    return window.tolist()


def _run_rank(me: Rank) -> _RankResult:
    logging.getLogger("graphlife").addHandler(logging.NullHandler())  # main() prints the error
    worker = _Worker(me)
    with contextlib.closing(worker.reduce):
        outcomes = [
            worker.transact("profile", disposable=True),
            worker.transact("attempt", fail=me.rank == me.world_size - 1),
            worker.transact("boot"),
        ]
        with contextlib.closing(worker.boot) as boot:
            tokens, replays = worker.decode()
            has_all_graphs = all(runner.sizes for runner in worker.runners.values())
        route = worker.reduce.route(torch.empty(1, device=me.device)).backend
    outcomes.append(_Outcome(boot.state, outcomes[-1].kept, live_resources()))
    return _RankResult(
        outcomes, route, tokens, _unsharded_tokens(me.device), replays, has_all_graphs
    )


_TITLES = (
    "1. A throw-away capture",
    "2. A capture in which the last rank fails, after the target has committed",
    "3. A good capture of target and draft",
    "4. Decode, then close",
)
_STATES = ["rolled_back", "rolled_back", "committed", "closed"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_rank_arguments(parser, 1, "2")


@common.without_traceback
def main(args: argparse.Namespace) -> int:
    """Run the demo, and return 1 if any of its checks fails."""
    ranks, device = args.ranks or 2, common.device_of(args)
    console = Console(markup=False, highlight=False, soft_wrap=True)
    console.print(f"graphlife demo: {ranks} ranks on {device}. The tables show rank 0's ledger.")
    results = [*filter(None, run_ranks(_run_rank, ranks, device=device, timeout=600))]
    for number, title in enumerate(_TITLES):
        outcomes = [result.outcomes[number] for result in results]
        console.print(f"\n{title}", style="bold")
        for rank, outcome in enumerate(outcomes):
            error = f" ({outcome.error})" if outcome.error else ""
            console.print(f"  rank {rank}: {outcome.state}{error}")
        console.print(_ledger(outcomes[0]))

    first = results[0]
    console.print(f"\nTokens: {' '.join(map(str, first.tokens[len(_PROMPT) :]))}")
    console.print(f"They took {first.target_replays} target replays; all-reduce: {first.route}.")
    checks = {
        "all ranks decided alike": all([o.state for o in r.outcomes] == _STATES for r in results),
        "graphs equal their eager steps, and tokens the unsharded model's": all(
            r.has_all_graphs and r.tokens == r.expected for r in results
        ),
        "everything was returned": not any(r.outcomes[i].kept for r in results for i in (0, 1, 3)),
    }
    for check, passed in checks.items():
        word, style = ("ok", "green") if passed else ("FAILED", "red")
        console.print(f"{word}: {check}", style=style)
    return 0 if all(checks.values()) else 1


def _ledger(outcome: _Outcome) -> Table:
    table = Table("owner", "kind", "name", "size", "outcome", box=None, padding=(0, 0, 0, 2))
    rows = collections.defaultdict(list)
    for entry in outcome.recorded:
        name = "" if entry.kind == "pinned" else entry.name  # one row for an owner's tensors
        rows[entry.owner, entry.kind, name, entry in outcome.kept].append(entry.nbytes)
    for (owner, kind, name, is_kept), sizes in rows.items():
        fate = "kept" if is_kept else "returned"
        table.add_row(owner, kind, name or f"{len(sizes)} tensors", fmt.size(sum(sizes)), fate)
    return table
