"""The time limit, on a clock that moves only when the run does some work."""

import os
import signal
import time
from functools import partial
from types import SimpleNamespace

import pytest
from binary_runs import SWITCHING, Job, assert_same_run
from runs import stop_in_step

import train_gpt_binary as binary

# Stopping needs three steps and two searches for the temperature, which leaves 8 s for steps.
TIMED = SWITCHING | {"iterations": 1000, "max_wallclock_seconds": 15}


def fake_clock(stop=None, scoring=100, stall=0):
    """A step takes 1 s on the last rank and less on the others, the search 2 s, and other work far longer."""
    now = [1000.0 * int(os.environ.get("RANK", 0))]

    def taking(seconds, work):
        def timed(*arguments, **options):
            now[0] += seconds
            return work(*arguments, **options)

        return timed

    binary.time = SimpleNamespace(perf_counter=lambda: now[0], strftime=time.strftime)
    binary.Trainer.step = taking((binary.World().rank + 1) / binary.World().size, binary.Trainer.step)
    binary.Training.queue_step = taking(stall, binary.Training.queue_step)
    for name, seconds in {
        "best_temperature": 2,
        "score_windows": scoring,
        "save_checkpoint": 100,
        "export": 100,
    }.items():
        setattr(binary, name, taking(seconds, getattr(binary, name)))
    if stop:
        stop_in_step(binary.Training, stop, signal.SIGTERM)


@pytest.fixture(scope="module")
def by_steps(tmp_path_factory, golf_data):
    return Job(tmp_path_factory.mktemp("by_steps"), golf_data).train(**SWITCHING)


@pytest.mark.parametrize("ranks", [None, 2, pytest.param(3, marks=pytest.mark.slow)])
def test_one_clock_drives_the_schedule_and_the_run_ends_within_the_limit(binary_job, by_steps, ranks):
    job = binary_job.train(ranks=ranks, before=fake_clock, val_loss_every=3, **TIMED)
    result = job.result()
    assert [result[name] for name in ("steps", "train_time_ms", "eval_time_ms", "in_time")] == [
        8,
        10_000,
        200_000,
        True,
    ]
    assert "stopping_early: wallclock_cap train_time:8000ms step:8/1000" in job.log()
    assert "total_train_time:10.00s" in job.log() and job.lines("temp_scaling optimal_T:")[0].endswith(":2000ms")
    assert job.switches() == by_steps.switches()
    assert [scale for _, scale in job.metrics("lr_scale")] == pytest.approx([1] * 7 + [0.625])
    assert job.metrics("val_bpb")[-1][0] == 8


def test_the_mean_step_time_leaves_out_validations_and_checkpoints(binary_job):
    lines = binary_job.train(before=fake_clock, val_loss_every=3).lines("step_avg:")
    assert [line.split()[2:] for line in lines] == [[f"t:{n}000ms", "step_avg:1000.00ms"] for n in range(1, 9)]
    assert binary_job.result()["tokens_per_s"] == 256


def test_a_resumed_run_has_only_the_time_that_was_left(binary_job, by_steps):
    assert binary_job.launch(before=partial(fake_clock, stop=6), **TIMED).statuses == [143]
    result = binary_job.train(before=fake_clock, **TIMED).result()
    assert "resumed step:6 train_time:6000ms" in binary_job.log()
    assert (result["steps"], result["train_time_ms"]) == (8, 10_000)
    assert_same_run(binary_job, by_steps)


def test_a_resumed_run_does_not_report_its_earlier_switches_again(binary_job, by_steps):
    assert binary_job.launch(before=partial(fake_clock, stop=4), **TIMED).statuses == [143]
    earlier = binary_job.switches()
    assert earlier + binary_job.train(before=fake_clock, **TIMED).switches() == by_steps.switches()


def test_a_run_whose_time_is_spent_resumes_at_the_export(binary_job, by_steps):
    assert binary_job.launch(before=partial(fake_clock, stop=8), **TIMED).statuses == [143]
    assert binary_job.train(before=fake_clock, **TIMED).resumed_at() == binary_job.result()["steps"] == 8
    assert_same_run(binary_job, by_steps)


def test_the_step_limit_ends_the_run_if_it_comes_first(binary_job, binary_unbroken):
    assert_same_run(binary_job.train(before=fake_clock, max_wallclock_seconds=100), binary_unbroken)
    assert not binary_job.lines("stopping_early")


def test_a_limit_too_short_to_stop_in_is_refused(binary_job):
    outcome = binary_job.launch(ranks=2, before=fake_clock, max_wallclock_seconds=7)
    assert "MAX_WALLCLOCK_SECONDS must exceed the 7.0 s" in outcome.refusal()


@pytest.mark.parametrize(
    "slow, line",
    [
        ({"stall": 20}, "total_train_time:23.00s (over MAX_WALLCLOCK_SECONDS)"),
        ({"scoring": 301}, "total_eval_time:602.0s (over the track's 600 s)"),
    ],
    ids=["training", "evaluation"],
)
def test_time_past_a_limit_is_marked(binary_job, slow, line):
    assert binary_job.train(before=partial(fake_clock, **slow), **TIMED).result()["in_time"] is False
    assert line in binary_job.log()
