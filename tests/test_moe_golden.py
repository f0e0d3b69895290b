"""Files that were written in format version 1 keep their meaning.

fixtures/moe_v1 holds the checkpoint after step 2 of a run of 4 on the data of fixtures/golf_v1, and that run's model
and figures. `PYTHONPATH=. python tests/test_moe_golden.py FOLDER` makes such a set. Add one for a new format, and keep
the old.
"""

import json
import shutil
import sys
import tempfile
from dataclasses import fields
from pathlib import Path

import pytest
from moe_runs import Job

import train_moe as moe

DATA, GOLDEN = (Path(__file__).resolve().parent / "fixtures" / name for name in ("golf_v1", "moe_v1"))
CHECKPOINT = "checkpoint_000000002.safetensors"


def make(folder):
    settings = {"d_model": 8, "n_heads": 1, "n_kv_heads": 1, "n_nano_experts": 3, "n_midi_experts": 3, "iterations": 4}
    settings |= {"n_macro_experts": 2, "midi_hidden": 8, "macro_hidden": 8, "muon_lr": 0.2, "adamw_lr": 0.1}
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as home:
        job = Job(Path(home), DATA).train(**settings)
        for name in (moe.MODEL_FILE, CHECKPOINT):
            shutil.copy(job.folder / name, folder)
        used = json.loads((job.folder / "settings.json").read_text())["settings"]
        figures = {"train_loss": [loss for _, loss in job.metrics("train_loss")], "val_loss": job.result()["val_loss"]}
    recipe = {spec.name: used[spec.name] for spec in fields(moe.Recipe)}
    moe.write_json(folder / "expected.json", {"settings": recipe} | figures)


@pytest.fixture
def expected():
    return json.loads((GOLDEN / "expected.json").read_text())


def job_with(home, name):
    job = Job(home, DATA)
    job.folder.mkdir(parents=True)
    shutil.copy(GOLDEN / name, job.folder)
    return job


def test_the_model_still_gives_its_score(tmp_path, expected):
    result = job_with(tmp_path, moe.MODEL_FILE).evaluate(data_path=DATA)
    assert result["val_loss"] == pytest.approx(expected["val_loss"], abs=1e-4)


def test_the_checkpoint_still_resumes_to_the_same_end(tmp_path, expected):
    job = job_with(tmp_path, CHECKPOINT).train(**expected["settings"])
    assert dict(job.metrics("train_loss")) == pytest.approx(dict(enumerate(expected["train_loss"][2:], 3)), abs=1e-4)
    assert job.result()["val_loss"] == pytest.approx(expected["val_loss"], abs=1e-4)
    assert job.result()["train_loss"] == pytest.approx(sum(expected["train_loss"]) / 4, abs=1e-4)
    assert job.state(2).keys() == job.state(4).keys()


if __name__ == "__main__":
    make(Path(sys.argv[1]))
