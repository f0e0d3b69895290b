"""Each option trains, changes the result, and survives export and reload."""

import pytest
import torch
from binary_runs import MODEL_OPTIONS, new_trainer, parsed
from medium_runs import of_kind

TRAINING_OPTIONS = """
UNTIE_AT_FRACTION=0.5
UNTIE_AT_FRACTION=0.5 EMBED_RANK=6 TIE_EMBEDDINGS=2
UNTIE_AT_FRACTION=0.5 EMBED_DIM=0
MATRIX_OPTIMIZER=adamw
MUON_WD=0.5
GRAD_CLIP_NORM=0.1
SEQ_LEN_START=8
SEQ_LEN_START=32
BATCH_TOKENS_START=128
WARMDOWN_FRACTION=0
""".strip().splitlines()


@pytest.mark.parametrize("option", MODEL_OPTIONS + TRAINING_OPTIONS)
def test_an_option_trains_changes_the_result_and_is_exported(binary_job, binary_unbroken, option):
    job = binary_job.train(**parsed(option))
    (_, first), *_ = job.metrics("train_loss")
    assert job.metrics("val_loss")[-1][1] < first - 0.1
    start, end = (of_kind(state, "weights") for state in (new_trainer(**parsed(option)).state(), job.state()))
    assert start.keys() == end.keys() and not [name for name in start if torch.equal(start[name], end[name])]
    assert job.result()["val_bpb"] != binary_unbroken.result()["val_bpb"]
    # What is trained is what is stored, so nothing at all is lost.
    assert job.metrics("val_bpb") == [(8, job.result()["roundtrip_val_bpb"])]
