"""A run that stops and starts again equals an unbroken one, and no run overwrites another."""

import shutil
import signal
from functools import partial

import pytest
from binary_runs import SWITCHING, Job, assert_same_run, assert_same_update
from runs import assert_identical, contents, documents, flip_byte, stop_in_step, write_shard

import train_gpt_binary as binary


@pytest.mark.parametrize("ranks", [None, 2, pytest.param(3, marks=pytest.mark.slow)])
def test_ten_steps_and_ten_more_equal_twenty(binary_job, ranks):
    options = {"ranks": ranks, "iterations": 20, "checkpoint_every": 0, "full_run_steps": 500}
    whole = Job(binary_job.home / "whole", binary_job.data).train(**options)
    assert whole.lines("ran out") == ["the training data ran out in step 4, and is repeated from here on"]
    binary_job.stop(10, **options)
    assert binary_job.train(**options).resumed_at() == 10
    assert_same_run(binary_job, whole, 20)


@pytest.mark.parametrize(
    "changes",
    [{}, pytest.param({"ranks": 2, "matrix_optimizer": "adamw", "mtp_heads": 1}, marks=pytest.mark.slow)],
    ids=str,
)
def test_a_run_can_stop_on_either_side_of_every_switch(binary_job, changes):
    whole, switches = Job(binary_job.home / "whole", binary_job.data).train(**SWITCHING | changes), []
    for step in range(1, 9):
        printed = binary_job.stop(step, **SWITCHING | changes).stdout
        assert f"stopped and saved at step {step}: start RUN_ID=test again" in printed
        switches += binary_job.switches()
    assert_same_run(binary_job.train(**SWITCHING | changes), whole)
    assert switches == whole.switches() and len(switches) == 4
    times = [ms for _, ms in binary_job.metrics("train_time_ms")]
    assert times == sorted(times)


@pytest.mark.parametrize(
    "before, signalled, number, after", [(2, 1, signal.SIGTERM, 3), (3, 2, signal.SIGINT, None)], ids=["more", "fewer"]
)
def test_a_signal_to_one_rank_stops_all_and_any_number_of_ranks_go_on(binary_job, before, signalled, number, after):
    """One step is compared, because after that a weight may round the other way."""
    binary_job.stop(7, number, signalled, ranks=before, **SWITCHING)
    same = Job(binary_job.home / "same", binary_job.data)
    shutil.copytree(binary_job.home / "logs", same.home / "logs")
    assert binary_job.train(ranks=after, **SWITCHING).resumed_at() == 7
    assert_same_update(binary_job.state(), same.train(ranks=before, **SWITCHING).state())


def test_a_killed_run_repeats_the_steps_after_its_last_whole_checkpoint(binary_job, binary_unbroken):
    killed = binary_job.launch(before=partial(stop_in_step, binary.Training, 6, signal.SIGKILL))
    assert killed.statuses == [-signal.SIGKILL] and len(binary_job.metrics("train_loss")) == 5
    flip_byte(binary_job.checkpoint(4), -2000)
    assert binary_job.train().resumed_at() == 2
    assert_same_run(binary_job, binary_unbroken)


def test_changes_to_the_mathematics_are_refused_by_name(binary_job):
    binary_job.stop(3)
    before = contents(binary_job.folder)
    message = binary_job.launch(ranks=2, matrix_lr=0.01, weight_type="ternary", iterations=2, ema=True).refusal()
    for name in ("MATRIX_LR was 0.04, not 0.01", "WEIGHT_TYPE was binary", "ITERATIONS was 8, not 2", "EMA was False"):
        assert name in message
    write_shard(binary_job.data / "fineweb_train_000001.bin", documents(420))
    assert "DATA_PATH" in binary_job.launch().refusal()
    assert contents(binary_job.folder) == before


def test_other_changes_and_moved_data_are_accepted(binary_job, binary_unbroken):
    binary_job.stop(3)
    binary_job.data = binary_job.data.rename(binary_job.home / "moved")
    logging = {"train_log_every": 1, "churn_log_every": 1, "val_loss_every": 1, "checkpoint_every": 0}
    binary_job.train(**logging, warmup_steps=0, sliding_eval=False, temp_scaling=False, compile_mode="max-autotune")
    assert_identical(binary_job.state(), binary_unbroken.state())


def test_a_finished_run_is_never_overwritten(binary_finished):
    before = contents(binary_finished.home / "logs")
    assert "RUN_ID=test is finished" in binary_finished.launch(ranks=2).refusal()
    assert "belongs to another run" in binary_finished.launch(run_id="new", artifact_dir="logs/test").refusal()
    assert contents(binary_finished.home / "logs") == before
