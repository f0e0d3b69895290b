"""Files that were written in format version 1 keep their meaning.

Each folder of fixtures/binary_v1 holds the checkpoint before the last step of a run on the data of fixtures/golf_v1,
and that run's artifact and figures. `PYTHONPATH=. python tests/test_binary_golden.py FOLDER` makes such a set. Add one
for a new format, and keep the old.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from binary_runs import SMALL, Job, parsed

import train_gpt_binary as binary

DATA, GOLDEN = (Path(__file__).resolve().parent / "fixtures" / name for name in ("golf_v1", "binary_v1"))
# The rates are high, so that every tensor matters after a few steps.
COMMON = "NUM_LAYERS=2 MODEL_DIM=8 NUM_HEADS=1 NUM_KV_HEADS=1 MLP_MULT=1 EMBED_DIM=6 MATRIX_LR=0.2 SCALAR_LR=0.1"
RUNS = {
    "binary": "TIED_EMBED_LR=0.1",
    "ternary": "WEIGHT_TYPE=ternary SCALE_BITS=16 FP_STORAGE=FP4 BITNET_GROUP_SIZE=24 EMA=1 UNTIE_AT_FRACTION=0.4 "
    "EMBED_RANK=4 BIGRAM_HASH=1 DIFF_ATTN=1 REFINER=1 ATTN_PROJ_TYPE=tversky TVERSKY_NUM_FEATURES=2",
}


def last_step(job):
    """Its loss, and how far it moved each tensor of the state. No rounding comes between these and the checkpoint."""
    before, after = job.state(4), job.state(5)
    moves = {name: (after[name] - x).double().norm().item() for name, x in before.items()}
    return moves | {"train_loss": job.metrics("train_loss")[-1][1]}


def make(folder, option):
    settings = SMALL | parsed(f"{COMMON} {option}") | {"iterations": 5}
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as home:
        job = Job(Path(home), DATA).train(**settings)
        for path in (job.artifact, job.checkpoint(4)):
            shutil.copy(path, folder)
        scores = {name: job.result()[name] for name in ("roundtrip_val_bpb", "val_bpb", "temperature")}
        binary.write_json(
            folder / "expected.json", {"settings": settings, "scores": scores, "last_step": last_step(job)}
        )


def expected(name):
    return json.loads((GOLDEN / name / "expected.json").read_text())


@pytest.mark.parametrize("name", RUNS)
def test_the_artifact_still_gives_its_score(tmp_path, name):
    scores, stride = expected(name)["scores"], expected(name)["settings"]["sliding_eval_stride"]
    result = Job(tmp_path, DATA).evaluate(data_path=DATA, artifact_dir=GOLDEN / name, sliding_eval_stride=stride)
    assert {key: result[key] for key in scores} == pytest.approx(scores, abs=1e-5)


@pytest.mark.parametrize("name", RUNS)
def test_the_checkpoint_still_resumes_to_the_same_end(tmp_path, name):
    job = Job(tmp_path, DATA)
    job.folder.mkdir(parents=True)
    shutil.copy(GOLDEN / name / job.checkpoint(4).name, job.folder)
    assert job.train(**expected(name)["settings"]).resumed_at() == 4
    assert last_step(job) == pytest.approx(expected(name)["last_step"], rel=1e-3)


if __name__ == "__main__":
    for name, option in RUNS.items():
        make(Path(sys.argv[1], name), option)
