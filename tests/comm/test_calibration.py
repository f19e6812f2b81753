"""Plans: the defaults, the room that they need, and the file that ``graphlife bench`` writes."""

import contextlib
import itertools
import json
import os
import random

import pytest
import torch

from graphlife import GraphlifeError, configure_logging
from graphlife.comm import calibration, layout
from graphlife.comm.calibration import Calibration, Topology
from graphlife.comm.schedules import GROUP, Operation, Plan, Schedule, default_plan, fitted_plan
from tests.support import ROOT
from tests.support.helpers import communicator, logged, part, python, total

PUSH, PULL, TWO_PUSH, TWO_PULL = Schedule
SUM = Operation.ALL_REDUCE
CPUS = Topology(("cpu", "cpu"), "peer")
SMALL = Calibration("gloo", {SUM: Plan(((0, PUSH),), cutoff=256)})


@pytest.fixture
def path():
    return calibration.location()


def test_defaults_trade_trips_for_bytes():
    def switches(operation, world, transport):
        return [(start >> 10, s) for start, s in default_plan(operation, world, transport).steps]

    assert switches(SUM, 2, "peer") == [(0, PUSH)]
    assert switches(SUM, 3, "peer") == [(0, PUSH), (72, TWO_PUSH)]
    assert switches(SUM, 4, "peer") == [(0, PUSH), (10, TWO_PUSH), (32, PULL), (96, TWO_PULL)]
    assert switches(SUM, 8, "peer") == [(0, PUSH), (3, TWO_PUSH), (54, TWO_PULL)]
    assert switches(SUM, 2, "host") == [(0, PUSH), (96, PULL)]
    assert switches(SUM, 8, "host") == [(0, PUSH), (4, TWO_PUSH), (109, TWO_PULL)]
    assert switches(Operation.LSE_REDUCE, 8, "peer") == [(0, PUSH), (54, PULL)]


def test_a_plan_follows_the_times_but_not_their_noise():
    kernels = {
        1000: {PUSH: 2, PULL: 3},
        2000: {PUSH: 4, PULL: 3.95},
        4000: {PUSH: 8, PULL: 6},
        8000: {PUSH: 16, PULL: 12},
    }

    def against(seconds):
        return fitted_plan({nbytes: {**times, GROUP: seconds} for nbytes, times in kernels.items()})

    assert against(10) == Plan(((0, PUSH), (3000, PULL)), 4000)
    assert against(1).cutoff == 0
    assert fitted_plan(kernels) == Plan(((0, PUSH), (3000, PULL)), None)


@pytest.mark.parametrize("world", range(2, 9))
def test_a_channel_has_room_for_every_call_up_to_its_cutoff(world):
    """An overrun would stay inside the region, where no sanitizer sees it."""
    dice = random.Random(world)
    for operation, _ in itertools.product(Operation, range(1500)):
        schedule, row = dice.choice(operation.schedules), int(2 ** dice.uniform(0, 13))
        packs = row * int(2 ** dice.uniform(0, 9))
        nbytes = packs * 16 * (world if operation is Operation.LSE_REDUCE else 1)
        cutoff = nbytes + dice.choice([0, dice.randrange(256), dice.randrange(nbytes)])
        room = layout.Layout.fitting(world, [(operation, schedule, cutoff)])
        grid = layout.grid(schedule, world, packs, dice.choice([0, row * (operation is SUM)]))
        assert (grid.blocks - 1) * grid.span < packs <= grid.blocks * grid.span
        assert grid.blocks <= 16 and grid.cells * (world if schedule.shots == 2 else 1) >= grid.span
        used = layout.buffer_bytes(operation, schedule, world, grid.blocks * grid.cells)
        assert used <= (room.recv_bytes if schedule.pushes else room.send_bytes)


def test_format_1_opens(monkeypatch):
    monkeypatch.setenv("GRAPHLIFE_CALIBRATION", str(ROOT / "tests/comm/calibration-1.json"))
    gpus = Topology(("Some GPU at 0000:01:00", "Some GPU at 0000:02:00"), "host")
    plans = {SUM: Plan(((0, PUSH), (49152, TWO_PULL)), 524288)}
    plans[Operation.LSE_REDUCE] = Plan(((0, PULL),), 0)
    assert calibration.find(gpus) == Calibration("nccl", plans)
    assert calibration.find(CPUS) is None


def test_saving_keeps_other_topologies():
    other = Topology(("cpu", "cpu"), "host")
    for topology in (CPUS, other):
        calibration.save({topology: SMALL})
    assert calibration.find(CPUS) == calibration.find(other) == SMALL


DAMAGE = {
    "empty": lambda text: "",
    "cut off": lambda text: text[:-9],
    "not text": lambda text: "\udcff\udcfe\0",
    "a list": lambda text: "[]",
    "nested for ever": lambda text: "[" * 100_000,
    "huge": lambda text: text + " " * (2 << 20),
    "no version": lambda text: text.replace("graphlife_calibration", "version"),
    "unknown schedule": lambda text: text.replace('"push"', '"shove"'),
    "a version that is no number": lambda text: text.replace('ion": 1', 'ion": NaN'),
    "unknown transport": lambda text: text.replace('"peer"', '"Peer"'),
    "a name pasted from a page": lambda text: text.replace('"cpu"', '"cpu\xa0"'),
    "negative cutoff": lambda text: text.replace("256", "-256"),
    "fractional cutoff": lambda text: text.replace("256", "2.5"),
    "no start at zero": lambda text: text.replace(" 0,", " 8,"),
    "schedule of another operation": lambda text: text.replace("all_reduce", "lse_reduce").replace(
        '"push"', '"two_shot_push"'
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_ignored_with_one_warning_and_never_lost(path, caplog, damage):
    calibration.save({CPUS: SMALL})
    path.write_bytes(damaged := DAMAGE[damage](path.read_text()).encode(errors="surrogateescape"))
    assert calibration.find(CPUS) is calibration.find(CPUS) is None
    (warning,) = caplog.messages
    assert str(path) in warning and "graphlife bench" in warning
    calibration.save({CPUS: SMALL})
    assert calibration.find(CPUS) == SMALL
    assert path.with_suffix(".json.damaged").read_bytes() == damaged


def test_a_newer_file_is_ignored_and_not_overwritten(path, caplog):
    path.write_text(newer := json.dumps({"graphlife_calibration": 2}))
    assert calibration.find(CPUS) is None and "Upgrade graphlife" in caplog.text
    with pytest.raises(GraphlifeError, match=r"format 2.* another file"):
        calibration.save({CPUS: SMALL})
    assert path.read_text() == newer


@pytest.mark.cpu
def test_all_ranks_follow_the_first_ones_file(run, path):
    calibration.save({CPUS: SMALL})

    @run(2)
    def _(me):
        if me.rank:
            os.environ["GRAPHLIFE_CALIBRATION"] += ".absent"
        for max_bytes, cutoff in [(None, 256), (1 << 20, 256), (128, 128)]:
            with contextlib.closing(communicator(me, max_bytes=max_bytes)) as reduce:
                for size, backend in [(cutoff // 4, "kernel"), (cutoff // 4 + 1, "fallback")]:
                    assert reduce.route(part(me, size)).backend == backend
                    assert torch.equal(reduce.all_reduce(part(me, size)), total(me, size))


@pytest.mark.cpu
@pytest.mark.parametrize("fault", ["another backend", "damage"])
def test_a_cutoff_that_does_not_apply_leaves_the_default(run, path, fault):
    calibration.save({CPUS: Calibration("nccl", SMALL.plans)})
    if fault == "damage":
        path.write_text("{")

    @run(2)
    def _(me):
        routes = map(communicator(me).route, (part(me, 1 << 16), part(me, (1 << 16) + 1)))
        assert [route.backend for route in routes] == ["kernel", "fallback"]


def test_what_bench_stores_is_what_a_communicator_uses(run_together, device, path, tmp_path):
    env = run_together.keywords["env"]
    printed = python("-m", "graphlife", "bench", "--ranks", 2, "--device", device, env=env).stdout
    print(printed)
    (stored,) = json.loads(path.read_text())["topologies"]
    assert f"torch {torch.__version__}" in printed
    tables = [block.splitlines() for block in printed.split("\n\n") if block.startswith("|")]
    assert len(tables) == len(Operation)
    for titles, rule, *rows in tables:
        assert titles.replace("|", " ").split()[:3] == ["KiB", stored["backend"], "push"]
        assert set(rule) == set("|-: ") and {len(row) for row in rows} == {len(titles)}
        figures = [[float(cell) for cell in row.split("|")[1:-1]] for row in rows]
        assert figures[-1][0] == 4096 and min(map(min, figures)) > 0
    assert list(stored["plans"]) == list(Operation) and str(path) in printed

    @run_together(2, backend=stored["backend"])
    def _(me):
        configure_logging(tmp_path)
        with contextlib.closing(communicator(me)) as reduce:
            assert torch.equal(reduce.all_reduce(part(me)), total(me))

    (opened,), plan = logged(tmp_path, "communicator.opened"), stored["plans"][SUM]
    assert opened["calibrated"] and opened["cutoffs"] == {SUM: plan["cutoff"]}
    assert opened["schedules"] == {SUM: plan["schedules"]}


def test_bench_refuses_a_file_that_it_cannot_write_before_it_measures(path):
    path.mkdir()
    done = python("-m", "graphlife", "bench", "--device", "cpu", status=1)
    assert done.stdout == "" and "Point GRAPHLIFE_CALIBRATION at another file" in done.stderr
