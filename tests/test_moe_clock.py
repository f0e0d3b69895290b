"""The time limit and checkpoints by the clock, on a clock that moves only when the run does some work."""

import os
import signal
import time
from functools import partial
from types import SimpleNamespace

import pytest
from runs import assert_identical, stop_in_step

import train_moe as moe

TIMED = {"iterations": 1000, "max_wallclock_seconds": 480}


def fake_clock(stop=None):
    """A step takes a minute on the last rank and less on the others. Other work takes far longer."""
    now = [1000.0 * int(os.environ.get("RANK", 0))]

    def taking(seconds, work):
        def timed(*arguments):
            now[0] += seconds
            return work(*arguments)

        return timed

    moe.time = SimpleNamespace(**vars(time) | {"perf_counter": lambda: now[0]})
    moe.Trainer.step = taking(60 * (moe.World().rank + 1) / moe.World().size, moe.Trainer.step)
    moe.Trainer.state, moe.score, moe.warm_up = (taking(999, f) for f in (moe.Trainer.state, moe.score, moe.warm_up))
    if stop:
        stop_in_step(moe.Training, stop, signal.SIGTERM)


@pytest.mark.parametrize("ranks", [None, 2])
def test_one_clock_ends_the_run_and_drives_the_schedule(moe_job, moe_unbroken, ranks):
    job = moe_job.train(ranks=ranks, before=fake_clock, **TIMED)
    assert (job.result()["steps"], job.result()["train_time_ms"]) == (8, 480_000)
    assert job.metrics("lr_scale") == moe_unbroken.metrics("lr_scale")
    assert job.result()["val_loss"] == pytest.approx(moe_unbroken.result()["val_loss"], rel=1e-5)


def test_a_resumed_run_has_only_the_time_that_was_left(moe_job, moe_unbroken):
    assert moe_job.launch(before=partial(fake_clock, stop=3), **TIMED).statuses == [143]
    job = moe_job.train(before=fake_clock, **TIMED)
    assert "resumed step:3 train_time:180000ms" in job.log() and job.result()["train_time_ms"] == 480_000
    assert_identical(job.state(), moe_unbroken.state())
    assert [row["sec_per_step"] for row in job.records("train")] == [60] * 4


@pytest.mark.parametrize(
    "ranks, every, minutes, steps", [(2, 0, 2.5, [3, 6, 8]), (None, 4, 3, [3, 4, 7, 8]), (None, 0, 0, [8])]
)
def test_checkpoints_fall_due_by_steps_or_by_the_clock(moe_job, ranks, every, minutes, steps):
    job = moe_job.train(ranks=ranks, before=fake_clock, checkpoint_every=every, checkpoint_minutes=minutes)
    assert [row["step"] for row in job.records("ckpt")] == steps
    assert sorted(moe.checkpoints_in(job.folder)) == [job.checkpoint(step) for step in steps[-2:]]


def test_the_reported_speed_leaves_out_validations_and_checkpoints(moe_job):
    job = moe_job.train(before=fake_clock)
    assert [(row["sec_per_step"], row["tok_per_sec"]) for row in job.records("train")] == [(60, 11 * 16 / 60)] * 4
    assert [row["elapsed_h"] for row in job.records("train")] == pytest.approx([2 / 60, 4 / 60, 6 / 60, 8 / 60])
    assert [line.split(" | ")[-1] for line in job.lines("h left")] == [f"{n / 60:.2f}h left" for n in (6, 4, 2, 0)]
