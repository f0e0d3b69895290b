"""Stopping and resuming, with router noise on and across the end of an epoch."""

import errno
import signal
import threading
from functools import partial

import pytest
from moe_runs import Job, assert_close_by_size, assert_same_run, timeless
from runs import assert_identical, contents, documents, flip_byte, stop_in_step, write_shard

import train_moe as moe


@pytest.mark.parametrize(
    "step, number", [(3, signal.SIGTERM), (4, signal.SIGINT), (5, signal.SIGTERM), (8, signal.SIGTERM)]
)
def test_a_stopped_run_resumes_to_the_same_bits_and_reports(moe_job, moe_unbroken, step, number):
    assert f"stopped and saved at step {step}" in moe_job.stop(step, number).stdout
    assert moe_job.train().resumed_at() == step
    assert_same_run(moe_job, moe_unbroken)


def test_a_signal_to_one_rank_stops_both_and_they_resume_to_the_same_bits(moe_job):
    whole = Job(moe_job.home / "whole", moe_job.data).train(ranks=2)
    moe_job.stop(3, rank=1, ranks=2)
    assert_same_run(moe_job.train(ranks=2), whole)


@pytest.mark.parametrize("before, after", [(2, 3), pytest.param(3, None, marks=pytest.mark.slow)])
def test_a_run_resumes_on_another_number_of_ranks(moe_job, moe_unbroken, before, after):
    moe_job.stop(3, ranks=before)
    assert moe_job.train(ranks=after, micro_batch_tokens=32).resumed_at() == 3
    assert_close_by_size(moe_job.state(), moe_unbroken.state(), tolerance=1e-3)
    reports = (timeless(job.records("train", "val", "final")) for job in (moe_job, moe_unbroken))
    for row, expected in zip(*reports, strict=True):
        assert row.pop("kind") == expected.pop("kind") and row.pop("is_best", 0) == expected.pop("is_best", 0)
        assert row == pytest.approx(expected, rel=1e-4)


def test_a_damaged_checkpoint_gives_way_to_the_one_before(moe_job, moe_unbroken):
    moe_job.stop(7)
    flip_byte(moe_job.checkpoint(7), -9)
    assert moe_job.train().resumed_at() == 6 and moe_job.lines("checkpoint_000000007.safetensors is cut short")
    assert_same_run(moe_job, moe_unbroken)


def test_a_run_whose_checkpoints_are_all_damaged_does_not_start_anew(moe_job):
    moe_job.stop(2)
    flip_byte(moe_job.checkpoint(2), -9)
    assert "checkpoint_000000002.safetensors is cut short" in moe_job.launch().refusal()


def test_another_recipe_or_other_data_is_refused_by_name(moe_job):
    moe_job.stop(3)
    message = moe_job.launch(midi_top_k=3, router_noise_std=0.2).refusal()
    assert "MIDI_TOP_K was 2, not 3" in message and "ROUTER_NOISE_STD was 0.1, not 0.2" in message
    write_shard(moe_job.data / "fineweb_train_000001.bin", documents(420))
    assert "DATA_PATH" in moe_job.launch().refusal()


def test_a_finished_run_is_never_overwritten(moe_finished):
    before = contents(moe_finished.home)
    assert "is finished" in moe_finished.launch().refusal() and contents(moe_finished.home) == before


def scoring(*losses, stop=None):
    """Validations give these losses in turn."""
    remaining = iter(losses)
    moe.score = lambda *_: next(remaining)
    if stop:
        stop_in_step(moe.Training, stop, signal.SIGTERM)


def test_the_best_model_is_kept_across_a_resume(moe_job):
    assert moe_job.launch(before=partial(scoring, 3.0, 2.0, stop=5), val_loss_every=2).statuses == [143]
    then = moe_job.state(4)
    moe_job.train(before=partial(scoring, float("nan"), 2.5), val_loss_every=2)
    assert [row["is_best"] for row in moe_job.records("val")] == [True, True, False, False]
    assert (moe_job.result()["best_val"], moe_job.result()["val_loss"]) == (2.0, 2.5)
    weights, facts = moe_job.stored(moe.BEST_FILE)
    assert (facts["step"], facts["val_loss"]) == (4, 2.0)
    assert_identical(weights["layers.1.attn.o.weight"], then["weights.o"][1])


@pytest.mark.parametrize("stopped", [False, True])
def test_a_run_that_starts_anew_does_not_inherit_a_best_model(moe_job, stopped):
    """The first attempt died after a validation, but before any checkpoint."""
    moe_job.stop(5)
    for path in moe.checkpoints_in(moe_job.folder):
        path.unlink()
    worse = {"n_layers": 1, "adamw_lr": 1e-4, "adamw_min_lr": 1e-5}
    if stopped:
        moe_job.stop(1, **worse)
    result = moe_job.train(**worse).result()
    assert result["best_val"] == min(loss for _, loss in moe_job.metrics("val_loss"))
    assert moe_job.stored(moe.BEST_FILE)[1]["shape"] == result["architecture"]


def disk_full_for(name):
    write_tensors = moe.write_tensors

    def write(path, tensors, facts):
        if f"{path.name} at {facts['step']}".endswith(name):
            raise OSError(errno.ENOSPC, "No space left on device")
        write_tensors(path, tensors, facts)

    moe.write_tensors = write


def test_a_failed_checkpoint_gets_a_warning_and_the_run_goes_on(moe_job, moe_unbroken):
    job = moe_job.train(before=partial(disk_full_for, "4.safetensors at 4"))
    (warning,) = job.lines("warning")
    assert "checkpoint" in warning and "No space left" in warning
    assert [(row["step"], row["ok"]) for row in job.records("ckpt")] == [(2, True), (4, False), (6, True), (8, True)]
    assert_same_run(job, moe_unbroken)


def test_a_model_that_cannot_be_written_is_an_error_and_the_run_can_be_finished_later(moe_job, moe_unbroken):
    assert "No space left" in moe_job.launch(before=partial(disk_full_for, "model.safetensors at 8")).refusal()
    assert not (moe_job.folder / "result.json").exists()
    assert_identical(moe_job.train().stored()[0], moe_unbroken.stored()[0])


def stop_on_a_full_disk():
    disk_full_for("3.safetensors at 3")
    stop_in_step(moe.Training, 3, signal.SIGTERM)


def test_a_stop_that_could_not_save_does_not_say_that_it_did(moe_job):
    outcome = moe_job.launch(ranks=2, before=stop_on_a_full_disk)
    assert "No space left" in outcome.refusal() and "stopped and saved" not in outcome.stdout


def write_only_after_the_next_step():
    stepped, save, queue_step = threading.Event(), moe.save_checkpoint, moe.Training.queue_step

    def step(training):
        queue_step(training)
        if training.step + 1 == 7:
            stepped.set()

    def late(folder, number, *rest):
        assert number != 6 or stepped.wait(60)
        save(folder, number, *rest)

    moe.Training.queue_step, moe.save_checkpoint = step, late


def test_training_goes_on_during_a_write_and_does_not_change_what_is_written(moe_job, moe_unbroken):
    assert_identical(moe_job.train(before=write_only_after_the_next_step).state(6), moe_unbroken.state(6))
