"""A run that stops and starts again equals an unbroken one, and no run overwrites another."""

import os
import shutil
import signal
import subprocess
from functools import partial

import pytest
import torch
from golf_runs import Job, command, stop_in_step
from runs import MACHINE, PATIENCE, assert_identical, contents, documents, flip_byte, write_shard


def assert_same_run(job, expected, step=8):
    assert_identical(job.state(step), expected.state(step))
    for name in ("train_loss", "grad_norm", "lr_scale", "val_loss"):
        assert job.metrics(name) == expected.metrics(name)
    assert job.artifact.read_bytes() == expected.artifact.read_bytes()
    assert job.result()["val_bpb"] == expected.result()["val_bpb"]


@pytest.mark.parametrize("ranks", [None, 2, 3])
def test_ten_steps_and_ten_more_equal_twenty(job, ranks):
    options = {"ranks": ranks, "iterations": 20, "checkpoint_every": 0, "full_run_steps": 20, "ema_decay": 0.9}
    whole = Job(job.home / "whole", job.data).train(**options)
    assert "the training data ran out in step 5, and is repeated from here on" in whole.log()
    job.stop(10, **options)
    assert job.train(**options).resumed_at() == 10
    assert_same_run(job, whole, 20)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "Ctrl-C"])
def test_a_signal_saves_first(job, unbroken, number):
    for step in (1, 3, 8):  # before the layers loop, just before the data runs out, and in the last step
        assert f"stopped and saved at step {step}: start RUN_ID=test again" in job.stop(step, number).stdout
    assert_same_run(job.train(), unbroken)
    times = [ms for _, ms in job.metrics("train_time_ms")]
    assert times == sorted(times)


@pytest.mark.parametrize(
    "before, signalled, number, after",
    [(2, 1, signal.SIGTERM, 3), (3, 2, signal.SIGINT, None), (1, 0, signal.SIGINT, 2)],
)
def test_a_signal_to_one_rank_stops_all_and_any_number_of_ranks_go_on(job, unbroken, before, signalled, number, after):
    job.stop(3, number, signalled, ranks=before)
    assert job.train(ranks=after).resumed_at() == 3
    torch.testing.assert_close(job.state(), unbroken.state(), rtol=1e-3, atol=1e-4)
    assert dict(job.metrics("train_loss")) == pytest.approx(dict(unbroken.metrics("train_loss")), abs=1e-4)


def test_a_killed_run_repeats_the_steps_after_its_checkpoint(job, unbroken):
    assert job.launch(before=partial(stop_in_step, 6, signal.SIGKILL)).statuses == [-signal.SIGKILL]
    assert len(job.metrics("train_loss")) == 5
    job.checkpoint(6).with_suffix(".safetensors.partial").write_bytes(b"half a file")
    assert job.train().resumed_at() == 4
    assert_same_run(job, unbroken)
    assert not list(job.folder.glob("*.partial"))


@pytest.mark.parametrize(
    "damage", [partial(flip_byte, position=-2000), partial(os.truncate, length=9000)], ids=["flipped", "cut"]
)
def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(job, unbroken, damage):
    job.stop(5)
    damage(job.checkpoint(5))
    assert job.train().resumed_at() == 4
    assert sum(line.startswith("warning:") and job.checkpoint(5).name in line for line in job.log()) == 1
    assert_same_run(job, unbroken)


def test_with_every_checkpoint_damaged_the_run_does_not_start_afresh(job):
    job.stop(3)
    for step in (2, 3):
        flip_byte(job.checkpoint(step), -2000)
    before = contents(job.folder)
    assert job.checkpoint(2).name in job.launch(ranks=2).refusal()
    assert contents(job.folder) == before


@pytest.mark.parametrize("ranks", [None, 2])
def test_changes_to_the_mathematics_are_refused_by_name(job, ranks):
    job.stop(3)
    before = contents(job.folder)
    message = job.launch(ranks=ranks, matrix_lr=0.01, model_dim=32, iterations=9).refusal()
    for change in ("MATRIX_LR was 0.026, not 0.01", "MODEL_DIM was 16, not 32", "ITERATIONS was 8, not 9"):
        assert change in message
    write_shard(job.data / "fineweb_train_000001.bin", documents(420))
    assert "DATA_PATH" in job.launch(ranks=ranks).refusal()
    assert contents(job.folder) == before


def test_other_changes_and_moved_data_are_accepted(job, unbroken):
    job.stop(3)
    job.data = job.data.rename(job.home / "moved")
    job.train(train_log_every=1, checkpoint_every=0, val_loss_every=3, warmup_steps=2, attention="sdpa")
    assert_identical(job.state(), unbroken.state())


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_finished_run_is_never_overwritten(finished, ranks):
    before = contents(finished.home / "logs")
    assert "RUN_ID=test is finished" in finished.launch(ranks=ranks).refusal()
    assert "logs/test/final_model.ptz" in finished.launch(ranks=ranks, run_id="new", artifact_dir="logs/test").refusal()
    assert contents(finished.home / "logs") == before


def test_an_unfinished_run_does_not_take_another_runs_artifact(job, unbroken):
    job.stop(1)
    job.folder.rename(job.folder.with_name("new"))
    shutil.copytree(unbroken.folder, job.folder)
    assert "belongs to another run" in job.launch(run_id="new", artifact_dir="logs/test").refusal()


@pytest.mark.slow
def test_sigterm_to_torchrun_saves_first(job):
    variables = MACHINE | job.variables(iterations=10**6, checkpoint_every=0)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(command(ranks=2), cwd=job.home, env=variables, **options) as process:
        next(line for line in process.stdout if line.startswith("step:2/"))
        process.terminate()
        process.communicate(timeout=PATIENCE)
    steps = len(job.metrics("train_loss"))
    assert process.returncode and job.log()[-1].startswith(f"stopped and saved at step {steps}:")
    assert job.state(steps)["steps.embedding"] == steps
