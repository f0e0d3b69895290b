"""A medium run that stops and starts again equals an unbroken one, and no run overwrites another."""

import signal
from functools import partial

import pytest
from medium_runs import Job, documents
from runs import assert_identical, contents, flip_byte, stop_in_step, write_shard

import train_gpt_medium as medium

EXTRAS = {"sampled_softmax": True, "tail_averaging": True, "mask_impossible": True}


def assert_same_run(job, expected, step=12):
    assert_identical(job.state(step), expected.state(step))
    for name in ("train_loss", "grad_norm", "lr_scale", "val_loss"):
        assert job.metrics(name) == expected.metrics(name)
    assert len({(x.folder / "model.safetensors").read_bytes() for x in (job, expected)}) == 1
    assert job.result()["val_loss"] == expected.result()["val_loss"]


@pytest.mark.parametrize("ranks", [None, 2, pytest.param(3, marks=pytest.mark.slow)])
def test_ten_steps_and_ten_more_equal_twenty(medium_job, ranks):
    options = {"ranks": ranks, "iterations": 20, "checkpoint_every": 0, "val_loss_every": 5}
    whole = Job(medium_job.home / "whole", medium_job.data).train(**options)
    medium_job.stop(10, **options)
    assert medium_job.train(**options).resumed_at() == 10
    assert whole.state(20)["counts"][3] > medium_job.state(10)["counts"][3] >= 2  # shards read, of the 2 there are
    assert_same_run(medium_job, whole, 20)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "Ctrl-C"])
def test_a_signal_saves_after_adams_next_update(medium_job, medium_unbroken, number):
    for step, saved in [(1, 2), (4, 4), (5, 6), (11, 12)]:  # tied, just untied, in the first epoch, at the end
        outcome = medium_job.stop(step, number, saved=saved, checkpoint_every=0)
        assert f"stopped and saved at step {saved}: start RUN_ID=test again" in outcome.stdout
        assert medium_job.state(saved)["counts"][2] == (saved > 2)
    medium_job.train()
    assert_identical(medium_job.state(), medium_unbroken.state())
    assert medium_job.metrics("train_loss") == medium_unbroken.metrics("train_loss")
    assert medium_job.result()["val_loss"] == medium_unbroken.result()["val_loss"]


def test_a_run_resumed_after_its_last_step_records_its_score_once(medium_job, medium_unbroken):
    medium_job.stop(12)
    assert medium_job.train().metrics("val_loss") == medium_unbroken.metrics("val_loss")


@pytest.mark.parametrize("ranks", [None, pytest.param(3, marks=pytest.mark.slow)])
def test_sampling_averaging_and_the_mask_resume_to_the_bit(medium_job, ranks):
    options = EXTRAS | {"ranks": ranks, "iterations": 21}
    whole = Job(medium_job.home / "whole", medium_job.data).train(**options)
    for step in (6, 18, 21):  # sampling, averaging, and after the blend
        medium_job.stop(step, **options)
    assert_identical(medium_job.train(**options).state(21), whole.state(21))
    assert whole.state(21)["counts"][1] == 5 and medium_job.result()["val_loss"] == whole.result()["val_loss"]


@pytest.mark.parametrize(("before", "signalled", "after"), [(2, 1, 3), (3, 2, None), (1, 0, 2)])
def test_a_signal_to_one_rank_stops_all_and_any_number_of_ranks_go_on(
    medium_job, medium_unbroken, before, signalled, after
):
    medium_job.stop(5, rank=signalled, saved=6, ranks=before, checkpoint_every=0)
    assert medium_job.train(ranks=after).resumed_at() == 6
    for name in ("train_loss", "val_loss"):
        assert dict(medium_job.metrics(name)) == pytest.approx(dict(medium_unbroken.metrics(name)), abs=1e-4)


def test_another_number_of_ranks_takes_over_the_whole_state(medium_job):
    medium_job.train(tail_averaging=True)
    (medium_job.folder / "result.json").unlink()
    expected = (medium_job.folder / "model.safetensors").read_bytes()
    medium_job.train(ranks=3, tail_averaging=True, before=save_on_resuming)
    assert (medium_job.folder / "model.safetensors").read_bytes() == expected
    assert_identical(medium_job.state(13), medium_job.state(12))


def save_on_resuming():
    resume = medium.Training.resume

    def resume_and_save(training):
        resume(training)
        training.step += 1
        training.save()

    medium.Training.resume = resume_and_save


def test_a_killed_run_with_a_damaged_checkpoint_goes_on_from_the_one_before(medium_job, medium_unbroken):
    killed = medium_job.launch(before=partial(stop_in_step, medium.Training, 8, signal.SIGKILL))
    assert killed.statuses == [-signal.SIGKILL]
    flip_byte(medium_job.checkpoint(6), -2000)
    assert medium_job.train().resumed_at() == 4
    assert_same_run(medium_job, medium_unbroken)


def test_changes_to_the_mathematics_are_refused_by_name_and_others_accepted(medium_job, medium_unbroken):
    medium_job.stop(4)
    before = contents(medium_job.folder)
    message = medium_job.launch(ranks=2, muon_lr=0.01, window_block=2, tail_averaging=1).refusal()
    for change in ("MUON_LR was 0.015, not 0.01", "WINDOW_BLOCK was 1, not 2", "TAIL_AVERAGING was False, not True"):
        assert change in message
    write_shard(added := medium_job.data / "fineweb_train_000003.bin", documents(420))
    assert "DATA_PATH" in medium_job.launch().refusal()
    assert contents(medium_job.folder) == before
    added.unlink()
    medium_job.data = medium_job.data.rename(medium_job.home / "moved")
    medium_job.train(train_log_every=0, checkpoint_every=0, val_loss_every=3, val_tokens=50, attention="sdpa")
    assert_identical(medium_job.state(), medium_unbroken.state())


def test_a_finished_run_is_never_overwritten(medium_finished):
    before = contents(medium_finished.home / "logs")
    assert "RUN_ID=test is finished" in medium_finished.launch(ranks=2).refusal()
    assert contents(medium_finished.home / "logs") == before


@pytest.mark.parametrize("mode", ["train", "eval", "sample"])
def test_a_run_of_the_other_track_is_refused_as_such_and_left_alone(job, medium_job, mode):
    job.stop(2)
    before = contents(job.home / "logs")
    assert "golf track" in medium_job.launch(mode=mode).refusal()
    assert contents(job.home / "logs") == before


def test_another_recipe_is_refused_before_the_log_is_touched(medium_job):
    medium_job.stop(4)
    before = contents(medium_job.home / "logs")
    assert "MUON_LR was" in medium_job.launch(muon_lr=0.5).refusal()
    assert contents(medium_job.home / "logs") == before


def test_a_run_killed_before_its_first_checkpoint_starts_afresh(medium_job, medium_unbroken):
    medium_job.launch(before=partial(stop_in_step, medium.Training, 1, signal.SIGKILL))
    assert medium_job.train().metrics("val_loss") == medium_unbroken.metrics("val_loss")
