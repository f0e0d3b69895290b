"""The time limit, on a clock that moves only when the run does some work."""

import os
import signal
import time
from functools import partial
from types import SimpleNamespace

import pytest
from golf_runs import stop_in_step
from runs import cpu_world

import train_gpt_golf as golf

TIMED = {"iterations": 1000, "max_wallclock_seconds": 25.5, "ttt_enabled": False}


def fake_clock(stop=None):
    """A step takes 1 s on the last rank and less on the others, calibration 2 s, and other work far longer."""
    now = [1000.0 * int(os.environ.get("RANK", 0))]

    def taking(seconds, work):
        def timed(*arguments, **options):
            now[0] += seconds
            return work(*arguments, **options)

        return timed

    golf.time = SimpleNamespace(perf_counter=lambda: now[0], strftime=time.strftime)
    golf.Trainer.step = taking((golf.World().rank + 1) / golf.World().size, golf.Trainer.step)
    golf.calibrate = taking(2, golf.calibrate)
    for name in ("score_plain", "save_checkpoint", "export"):
        setattr(golf, name, taking(100, getattr(golf, name)))
    if stop:
        stop_in_step(stop, signal.SIGTERM)


@pytest.mark.parametrize("ranks", [None, 2, 3])
def test_steps_and_calibration_end_within_the_limit(job, ranks):
    result = job.train(ranks=ranks, before=fake_clock, val_loss_every=7, **TIMED).result()
    assert "gptq:reserving 5.50s" in job.log()  # three steps, and calibration with a quarter to spare
    assert (result["steps"], result["train_time_ms"]) == (20, 22_000)
    assert "stopping_early: wallclock_cap train_time:20000ms step:20/1000" in job.log()
    assert "total_train_time:22.00s with calibration" in job.log()
    assert "layer_loop:enabled step:7 frac:0.350" in job.log()
    scales = [min(1, max((1 - step / 20) / 0.85, 0.1)) for step in range(20)]
    assert [scale for _, scale in job.metrics("lr_scale")] == pytest.approx(scales)


def test_a_resumed_run_has_only_the_time_that_was_left(job):
    assert job.launch(before=partial(fake_clock, stop=9), **TIMED).statuses == [143]
    result = job.train(before=fake_clock, **TIMED).result()
    assert "resumed step:9 train_time:9000ms" in job.log()
    assert (result["steps"], result["train_time_ms"], result["tokens_per_s"]) == (20, 22_000, 192)


def test_a_larger_reserve_is_kept(job):
    assert job.train(before=fake_clock, gptq_reserve_seconds=15.5, **TIMED).result()["steps"] == 10


def test_the_step_limit_ends_the_run_if_it_comes_first(job, unbroken):
    job.train(before=fake_clock, **TIMED | {"iterations": 8})
    assert job.metrics("train_loss") == unbroken.metrics("train_loss")
    assert not any(line.startswith("stopping_early") for line in job.log())


def test_a_limit_too_short_for_calibration_is_refused(job):
    outcome = job.launch(ranks=2, before=fake_clock, **TIMED | {"max_wallclock_seconds": 5})
    assert "MAX_WALLCLOCK_SECONDS must exceed the 5.5 s" in outcome.refusal()


def test_a_stall_past_the_limit_is_marked_in_the_result(job, unbroken):
    assert unbroken.result()["in_time"] is True
    assert job.train(before=stalling_clock, **TIMED).result()["in_time"] is False


def stalling_clock():
    fake_clock()
    now, queue_step = golf.time.perf_counter, golf.Training.queue_step

    def stalled(training):
        if training.step == 5:
            golf.time.perf_counter = lambda: now() + 60
        queue_step(training)

    golf.Training.queue_step = stalled


@pytest.mark.parametrize(("limit", "done"), [(0, 1), (5.5, 4), (100, 10)])
def test_calibration_stops_before_it_would_pass_the_limit(limit, done):
    clock = golf.Clock(cpu_world())
    for _ in golf.while_time_lasts(clock, limit, range(10)):
        clock.counted += 1
    assert clock.seconds == done
