"""What is on the medium track's clock, and its time limit, on a clock that moves only when the run does some work."""

import os
import signal
import time
from functools import partial
from types import SimpleNamespace

import pytest
from runs import stop_in_step

import train_gpt_medium as medium

TIMED = {"iterations": 1024, "max_wallclock_seconds": 16}


def fake_clock(stop=None):
    """A step takes 1 s on the last rank and less on the others, the blend 2 s, the mask 4 s, and other work longer."""
    now = [1000.0 * int(os.environ.get("RANK", 0))]

    def slow_down(owner, name, seconds):
        work = getattr(owner, name)

        def timed(*arguments):
            now[0] += seconds
            return work(*arguments)

        setattr(owner, name, timed)

    medium.time = SimpleNamespace(perf_counter=lambda: now[0], strftime=time.strftime)
    slow_down(medium.Trainer, "step", (medium.World().rank + 1) / medium.World().size)
    slow_down(medium.TailAverages, "blend", 2)
    for name, seconds in {"impossible_pairs": 4, "score": 100, "save_checkpoint": 100, "save_model": 100}.items():
        slow_down(medium, name, seconds)
    if stop:
        stop_in_step(medium.Training, stop, signal.SIGTERM)


@pytest.mark.parametrize("ranks", [None, 2, 3])
def test_the_limit_hurries_the_whole_schedule(medium_job, ranks):
    result = medium_job.train(ranks=ranks, before=fake_clock, val_loss_every=7, **TIMED).result()
    assert (result["steps"], result["train_time_ms"]) == (16, 16_000)
    assert "stopping_early: wallclock_cap train_time:16000ms step:16/1024" in medium_job.log()
    scales = [medium.schedule(medium.Settings(iterations=1024), 64 * step).lr_scale for step in range(16)]
    assert [scale for _, scale in medium_job.metrics("lr_scale")] == scales
    assert medium_job.state(16)["counts"][2] == 1  # untied


def test_a_resumed_run_has_only_the_time_that_was_left(medium_job):
    assert medium_job.launch(before=partial(fake_clock, stop=9), **TIMED).statuses == [143]
    result = medium_job.train(before=fake_clock, **TIMED).result()
    assert "resumed step:10 train_time:10000ms" in medium_job.log()
    assert (result["steps"], result["train_time_ms"]) == (16, 16_000)
    assert result["tokens_per_s"] == (2 * 64 + 128 + 192 + 12 * 256) / 16


def test_the_step_limit_ends_the_run_if_it_comes_first(medium_job, medium_unbroken):
    medium_job.train(before=fake_clock, max_wallclock_seconds=16)
    assert medium_job.metrics("train_loss") == medium_unbroken.metrics("train_loss")
    assert not any(line.startswith("stopping_early") for line in medium_job.log())


def test_the_blend_and_the_mask_are_on_the_clock_and_nothing_else_but_steps(medium_job):
    result = medium_job.train(before=fake_clock, val_loss_every=5, tail_averaging=1, mask_impossible=1).result()
    assert result["train_time_ms"] == 12_000 + 2_000 + 4_000
    assert f"step:12/12 val_loss:{result['val_loss']:.4f} train_time:18000ms step_avg:1500.00ms" in medium_job.log()
