"""Backups of MoE runs, and arrays from the Hub, through the real client and a stand-in on loopback."""

import io
import threading
from functools import partial

import numpy as np
import pytest
from huggingface_hub import constants
from moe_runs import Job
from runs import assert_identical, contents, stop_in_step, write_data
from writable_hub import WritableHub

import train_moe as moe

REPO = "me/cascade"
LAST = "test/checkpoint_000000008.safetensors"


@pytest.fixture
def hub():
    with WritableHub() as server:
        yield server
        server.shutdown()


def connect(url, then=None):
    """For `before`. The client read its variables at import, which is past for a forked rank."""
    constants.ENDPOINT, constants.HF_HUB_OFFLINE, constants.HF_HUB_DISABLE_IMPLICIT_TOKEN = url, False, True
    constants.HUGGINGFACE_CO_URL_TEMPLATE = url + "/{repo_id}/resolve/{revision}/{filename}"
    constants.HF_HUB_CACHE, constants.HF_HUB_DISABLE_TELEMETRY = "cache", True
    moe.UPLOAD_WAITS = 0, 0, 0
    if then:
        then()


def wait_for_each_upload(stop=None):
    offer = moe.Backup.offer
    moe.Backup.offer = lambda backup, log: (offer(backup, log), backup.thread.join())
    if stop:
        stop_in_step(moe.Training, stop, 15)


@pytest.fixture
def machine(tmp_path, hub):
    """Makes a working folder by name. Its launches reach the stand-in, and name the repository."""
    data = write_data(tmp_path / "data")

    def make(name="first"):
        job = Job(tmp_path / name, data)
        launch = job.launch

        def connected(then=wait_for_each_upload, **changes):
            return launch(before=partial(connect, hub.url, then), **{"hub_repo": REPO, "hub_minutes": 0} | changes)

        job.launch = connected
        return job

    return make


def stop_at(job, step):
    assert set(job.launch(then=partial(wait_for_each_upload, step)).statuses) == {143}
    return job


def test_nothing_reaches_the_hub_unless_a_repository_is_named(machine, hub):
    assert machine().train(hub_repo="").result() and not hub.requests


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_run_ends_in_a_private_repository_with_one_checkpoint(machine, hub, ranks):
    job = machine().train(ranks=ranks)
    local = {f"test/{path.name}": path.read_bytes() for path in job.folder.iterdir() if path != job.checkpoint(6)}
    assert hub.repos[REPO].pop("test/log.txt").startswith(b'"""CascadeFormer') and hub.repos[REPO] == local
    assert hub.private == {REPO: True} and {LAST, "test/result.json", "test/model.safetensors"} <= local.keys()
    assert [sum("checkpoint" in name for name in names) for names in hub.commits] == [1] * 5
    assert not any("squash" in path for path in hub.requests)


def test_the_references_variables_name_the_repository(machine, hub):
    machine().train(hub_repo="", hf_model_repo_base="me/base", cascadeformer_session_id=12, hub_squash=1)
    assert "test/metrics_session012.jsonl" in hub.repos["me/base-session-012"]
    assert hub.requests[-1] == "/api/models/me/base-session-012/super-squash/main"


def test_other_files_in_the_repository_stay(machine, hub):
    theirs = {
        "README.md": b"mine",
        "other/checkpoint_000000002.safetensors": b"a",
        "test/deep/checkpoint_000000099.safetensors": b"b",
    }
    hub.repos[REPO] = dict(theirs)
    machine().train()
    assert theirs.items() < hub.repos[REPO].items()


def test_between_large_uploads_only_the_reports_travel(machine, hub):
    machine().train(hub_minutes=60)
    held = [name for names in hub.commits for name in names if "checkpoint" in name]
    assert held == ["test/checkpoint_000000002.safetensors"] * 4 + [LAST]


@pytest.mark.parametrize("stale", [False, True])
def test_another_machine_resumes_from_the_hub_to_the_same_end(machine, stale):
    unbroken, second = machine("unbroken").train(hub_repo=""), machine("second")
    if stale:
        stop_at(second, 2)
    stop_at(machine(), 5)
    second.train()
    assert second.resumed_at() == 5 and second.metrics("train_loss") == unbroken.metrics("train_loss")
    assert_identical(second.state(), unbroken.state())


def test_a_run_that_is_finished_there_is_not_trained_again(machine, hub):
    first = machine().train()
    uploaded, second = dict(hub.repos[REPO]), machine("second")
    assert "is finished" in second.launch().refusal()
    assert second.result() == first.result() and hub.repos[REPO] == uploaded


@pytest.mark.parametrize("broken", ["/api/", "/resolve/"])
def test_a_hub_that_cannot_be_read_does_not_start_the_run_anew(machine, hub, broken):
    stop_at(machine(), 5)
    hub.refuses, second = lambda path: broken in path, machine("second")
    assert f"cannot read HUB_REPO={REPO}" in second.launch(ranks=2).refusal()
    assert not list(second.home.rglob("*.safetensors"))


def test_failed_uploads_lose_nothing_and_stop_nothing(machine, hub):
    job = stop_at(machine(), 2)
    hub.refuses = lambda path: True
    job.train()
    assert job.checkpoint(8).exists() and job.result()["steps"] == 8 and len(hub.commits) == 1
    assert sum(line.startswith(f"warning: the upload to {REPO} failed") for line in job.log()) == 4


def test_an_upload_is_tried_again(machine, hub):
    tries = []
    hub.refuses = lambda path: "/commit/" in path and (tries.append(path) or len(tries) % 4 > 0)
    job = machine().train()
    assert LAST in hub.repos[REPO] and len(tries) == 20 and not any("warning" in line for line in job.log())


def test_training_goes_on_while_an_upload_hangs(machine, hub):
    job, seen = machine(), []

    def hang(path):
        while "/commit/" in path and not (job.folder / "result.json").exists():
            seen.append(threading.Event().wait(0.05))

    hub.refuses = hang
    job.train(then=None)
    assert seen and LAST in hub.repos[REPO] and len(hub.commits) == 2


def test_a_later_checkpoint_there_is_not_replaced(machine, hub):
    def overtake(path):
        if hub.commits:
            hub.repos[REPO]["test/checkpoint_000000100.safetensors"] = b"later"

    hub.refuses = overtake
    job = machine().train()
    assert len(hub.commits) == 1 and "it holds a later checkpoint" in job.log()[-1]


def test_arrays_come_from_a_named_data_set(machine, hub):
    def array(rows):
        np.save(file := io.BytesIO(), np.random.default_rng(rows).integers(40, size=(rows, 12)))
        return file.getvalue()

    files = {"train_tokens.npy": array(50), "val_tokens.npy": array(3), "metadata.json": b'{"vocab_size": 40}'}
    hub.repos["me/text"] = files | {"other.bin": b"large"}
    job = machine().train(hub_repo="", data_path="", hf_dataset_repo="me/text")
    assert job.result()["val_tokens"] == 33 and not any("other.bin" in path for path in hub.requests)
    assert "HF_DATASET_REPO=me/absent" in machine("second").launch(data_path="", hf_dataset_repo="me/absent").refusal()


def test_a_last_upload_that_failed_is_made_up_for(machine, hub):
    job = stop_at(machine(), 2)
    hub.refuses = lambda path: True
    job.train()
    hub.refuses, before = lambda path: False, contents(job.home / "logs")
    job.train(ranks=2)
    assert {LAST, "test/result.json", "test/model.safetensors"} <= hub.repos[REPO].keys()
    assert contents(job.home / "logs") == before and "is finished" in job.launch().refusal()


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("theirs", [4, 12])
def test_another_run_of_the_same_name_there_is_neither_fetched_nor_replaced(machine, hub, finished, theirs):
    machine("other").train(iterations=theirs)
    job = machine()
    job.launch(hub_repo="", then=partial(wait_for_each_upload, None if finished else 6))
    here, there = contents(job.home), dict(hub.repos[REPO])
    assert "another ITERATIONS" in job.launch().refusal()
    assert (contents(job.home), hub.repos[REPO]) == (here, there)
