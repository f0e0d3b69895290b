"""The run log, the metrics file and the clock."""

import json
import math
from types import SimpleNamespace

import pytest
from golf_runs import on_ranks
from runs import cpu_world

import train_gpt_golf as golf


def test_lines_reach_the_file_at_once_and_the_console_unless_kept_from_it(tmp_path, capsys):
    path = tmp_path / "new" / "log.txt"
    for line in ("first é", "second"):
        log = golf.Log(cpu_world(), path)
        log(line)
        log("quiet \udcff", console=False)  # as from a prompt that is not UTF-8
        assert path.read_text("utf-8").endswith(f"{line}\nquiet \\udcff\n")
        log.file.close()
    assert path.read_text("utf-8").startswith("first é") and capsys.readouterr().out == "first é\nsecond\n"


def test_two_runs_cannot_write_one_log(tmp_path):
    with golf.Log(cpu_world(), tmp_path / "log.txt").file, pytest.raises(golf.UserError, match=r"log\.txt.*RUN_ID"):
        golf.Log(cpu_world(), tmp_path / "log.txt")


def test_metrics_are_strict_json_and_are_cut_back_to_the_resumed_step(tmp_path):
    path = tmp_path / "metrics.jsonl"
    metrics = golf.Metrics(cpu_world(), path, 0)
    for step, loss in enumerate([2.5, math.nan, 1.5], 1):
        metrics.add(step, loss=loss)
    path.write_text(path.read_text() + '{"step": 4, "lo')
    golf.Metrics(cpu_world(), path, 2).add(3, loss=1.0)
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    assert rows == [{"step": 1, "loss": 2.5}, {"step": 2, "loss": None}, {"step": 3, "loss": 1.0}]


def timed(world):
    now = [50.0]
    golf.time = SimpleNamespace(perf_counter=lambda: now[0])
    clock, readings = golf.Clock(world, seconds=10), []
    for _ in range(2):
        with clock.running():
            now[0] += 1 + world.rank
            readings.append(clock.seconds)
        now[0] += 100
    return [*readings, clock.seconds]


def test_the_clock_counts_only_while_running_and_follows_the_slowest_rank():
    assert on_ranks(2, timed) == [[11, 13, 14], [12, 14, 14]]


@pytest.mark.parametrize(
    "name, share", [("NVIDIA H100 80GB HBM3", 378 / 989.4), ("NVIDIA H100 PCIe", 0.5), ("NVIDIA T4", None)]
)
def test_utilisation_uses_the_cards_own_peak(monkeypatch, name, share):
    monkeypatch.setattr(golf.torch.cuda, "get_device_name", lambda: name)
    assert golf.utilisation(SimpleNamespace(gpu=True), 378e12) == pytest.approx(share)
