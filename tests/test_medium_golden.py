"""Medium runs that were written in format version 1 keep their meaning.

fixtures/medium_v1 holds the checkpoint after step 4 of a run of 6 on the data of fixtures/golf_v1, and that run's model
and figures. `PYTHONPATH=. python tests/test_medium_golden.py FOLDER` makes such a set. Add one for a new format.
"""

import json
import lzma
import sys
import tempfile
from pathlib import Path

import pytest
from medium_runs import SMALL, Job

import train_gpt_medium as medium

DATA, GOLDEN = (Path(__file__).resolve().parent / "fixtures" / name for name in ("golf_v1", "medium_v1"))
CHECKPOINT, MODEL = "checkpoint_000000004.safetensors", "model.safetensors"


def make(folder):
    settings = SMALL | {"iterations": 6, "mlp_mult": 1, "mixer_dim": 2}
    settings |= {"muon_lr": 0.1, "adam_lr": 0.02}  # so that every tensor matters by then
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as home:
        job = Job(Path(home), DATA).train(**settings)
        for name in (CHECKPOINT, MODEL):
            (folder / f"{name}.xz").write_bytes(lzma.compress((job.folder / name).read_bytes()))
        figures = {"train_loss": [loss for _, loss in job.metrics("train_loss")], "val_loss": job.result()["val_loss"]}
    medium.write_json(folder / "expected.json", {"settings": settings} | figures)


def restored(home, name):
    job = Job(home, DATA)
    job.folder.mkdir(parents=True)
    (job.folder / name).write_bytes(lzma.decompress((GOLDEN / f"{name}.xz").read_bytes()))
    return job, json.loads((GOLDEN / "expected.json").read_text())


def test_the_model_still_gives_its_score(tmp_path):
    job, expected = restored(tmp_path, MODEL)
    result = job.evaluate(data_path=DATA, val_seq_len=expected["settings"]["val_seq_len"])
    assert result["val_loss"] == pytest.approx(expected["val_loss"], abs=1e-5)


def test_the_checkpoint_still_resumes_to_the_same_end(tmp_path):
    job, expected = restored(tmp_path, CHECKPOINT)
    assert "FP8_BLOCKS was False" in job.launch(**expected["settings"]).refusal()
    job.train(**expected["settings"], fp8_blocks=0)  # the changelog's upgrade step
    assert dict(job.metrics("train_loss")) == pytest.approx(dict(enumerate(expected["train_loss"][4:], 5)), abs=1e-4)
    assert job.result()["val_loss"] == pytest.approx(expected["val_loss"], abs=1e-4)
    assert job.state(4).keys() - {"scales.fp8"} == job.state(6).keys()  # FP8 scales are no longer state


if __name__ == "__main__":
    make(Path(sys.argv[1]))
