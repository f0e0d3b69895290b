"""Files that were written in format version 1 keep their meaning.

fixtures/golf_v1 holds data, the checkpoint after step 2 of a run of 4, and that run's artifact and figures.
`PYTHONPATH=. python tests/test_golf_golden.py FOLDER` makes such a set. Add one for a new format, and keep the old.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from golf_runs import Job
from runs import write_data

import train_gpt_golf as golf

GOLDEN = Path(__file__).parent / "fixtures" / "golf_v1"
CHECKPOINT = "checkpoint_000000002.safetensors"


def make(folder):
    settings = {"num_layers": 2, "model_dim": 8, "num_heads": 1, "mlp_mult": 1.0, "gate_window": 4, "lqer_rank": 2}
    settings |= {"loop_start": 0, "loop_end": 0, "parallel_start_layer": 1, "iterations": 4}
    settings |= {"matrix_lr": 0.2, "tied_embed_lr": 0.2, "scalar_lr": 0.2}  # so that every tensor matters by then
    with tempfile.TemporaryDirectory() as home:
        job = Job(Path(home), write_data(folder.resolve())).train(**settings)
        for path in (job.artifact, job.folder / CHECKPOINT):
            shutil.copy(path, folder)
        figures = {"train_loss": [loss for _, loss in job.metrics("train_loss")]}
        figures |= {name: job.result()[name] for name in ("ema_val_bpb", "quantized_val_bpb", "val_bpb")}
        given = {name: value for name, value in job.variables(**settings).items() if name != "DATA_PATH"}
    golf.write_json(folder / "expected.json", {"settings": {name.lower(): given[name] for name in given}} | figures)


@pytest.fixture
def expected():
    return json.loads((GOLDEN / "expected.json").read_text())


def test_the_artifact_still_gives_its_score(tmp_path, expected):
    result = Job(tmp_path, GOLDEN).evaluate(**expected["settings"], data_path=GOLDEN, artifact_dir=GOLDEN)
    for name in ("quantized_val_bpb", "val_bpb"):
        assert result[name] == pytest.approx(expected[name], abs=1e-4)


def test_the_checkpoint_still_resumes_to_the_same_end(tmp_path, expected):
    job = Job(tmp_path, GOLDEN)
    job.folder.mkdir(parents=True)
    shutil.copy(GOLDEN / CHECKPOINT, job.folder)
    job.train(**expected["settings"])
    assert dict(job.metrics("train_loss")) == pytest.approx(dict(enumerate(expected["train_loss"][2:], 3)), abs=1e-4)
    assert job.result()["ema_val_bpb"] == pytest.approx(expected["ema_val_bpb"], abs=1e-4)
    assert job.state(2).keys() == job.state(4).keys()


if __name__ == "__main__":
    make(Path(sys.argv[1]))
