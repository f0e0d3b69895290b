"""CHECKPOINT_DIR, which every track takes from the same shared blocks."""

import os
import shutil
import signal
from functools import partial

import pytest
from binary_runs import assert_same_run
from runs import contents, stop_in_step

ELSEWHERE = "big disk/saved"


def stop(job, **options):
    outcome = job.launch(before=partial(stop_in_step, job.script.Training, 4, signal.SIGTERM), **options)
    assert set(outcome.statuses) == {143}, outcome.stderr


@pytest.mark.parametrize("ranks", [None, 2])
def test_checkpoints_go_under_the_run_id_and_the_rest_stays_in_logs(binary_job, ranks):
    stop(binary_job, ranks=ranks, checkpoint_dir=ELSEWHERE)
    assert binary_job.train(ranks=ranks, checkpoint_dir=ELSEWHERE).resumed_at() == 4
    kept = [binary_job.checkpoint(step).name for step in (6, 8)]
    assert sorted(os.listdir(binary_job.home / ELSEWHERE / "test")) == kept
    assert sorted(os.listdir(binary_job.folder)) == [
        binary_job.artifact.name,
        "metrics.jsonl",
        "result.json",
        "settings.json",
    ]


@pytest.mark.parametrize("first, then", [(ELSEWHERE, "logs"), ("logs", ELSEWHERE), (ELSEWHERE, "third")])
def test_resuming_with_another_folder_is_refused(binary_job, first, then):
    stop(binary_job, checkpoint_dir=first)
    before = contents(binary_job.home)
    assert f"CHECKPOINT_DIR was {first}, not {then}" in binary_job.launch(ranks=2, checkpoint_dir=then).refusal()
    assert contents(binary_job.home) == before


def test_checkpoints_may_be_moved_and_their_folder_spelled_in_another_way(binary_job, binary_unbroken):
    stop(binary_job, checkpoint_dir=ELSEWHERE)
    for path in (binary_job.home / ELSEWHERE).glob("test/*"):
        shutil.move(path, binary_job.folder)
    assert binary_job.train(checkpoint_dir=binary_job.home / "logs").resumed_at() == 4
    assert_same_run(binary_job, binary_unbroken)


def test_runs_that_share_a_folder_do_not_resume_each_other(binary_job):
    stop(binary_job, run_id="other", checkpoint_dir=ELSEWHERE)
    before = contents(binary_job.home / ELSEWHERE / "other")
    assert not binary_job.train(checkpoint_dir=ELSEWHERE, seed=1).lines("resumed")
    assert contents(binary_job.home / ELSEWHERE / "other") == before != {}


def test_the_checkpoints_alone_resume_a_run_and_guard_its_settings(binary_job, binary_unbroken):
    stop(binary_job, checkpoint_dir=ELSEWHERE)
    shutil.rmtree(binary_job.home / "logs")
    assert "SEED was 42, not 1" in binary_job.launch(checkpoint_dir=ELSEWHERE, seed=1).refusal()
    assert binary_job.train(checkpoint_dir=ELSEWHERE).resumed_at() == 4
    assert binary_job.artifact.read_bytes() == binary_unbroken.artifact.read_bytes()


def test_a_folder_that_cannot_be_made_is_refused_before_training(binary_job):
    assert "data/metadata.json" in binary_job.launch(ranks=2, checkpoint_dir="data/metadata.json").refusal()
    assert not binary_job.lines("step:1/8")


@pytest.mark.parametrize("track", ["job", "medium_job"], ids=["golf", "medium"])
def test_the_other_tracks_do_the_same(request, track):
    job = request.getfixturevalue(track)
    stop(job, checkpoint_dir=ELSEWHERE)
    assert (job.home / ELSEWHERE / "test" / job.checkpoint(4).name).exists()
    assert f"CHECKPOINT_DIR was {ELSEWHERE}, not logs" in job.launch().refusal()
    assert job.train(checkpoint_dir=ELSEWHERE).resumed_at() == 4
    assert not list(job.folder.glob("checkpoint_*"))
