"""The golf script's defaults, presets, rules between settings, and its peers' variables."""

import os
from dataclasses import fields
from pathlib import Path

import pytest

import train_gpt_golf as golf

# The run command of record 1855.
RECORD = """
ITERATIONS=20000 MAX_WALLCLOCK_SECONDS=600 TRAIN_BATCH_TOKENS=786432 TRAIN_SEQ_LEN=2048 EVAL_SEQ_LEN=2048 SEED=1337
VAL_BATCH_TOKENS=524288 VAL_LOSS_EVERY=0 TRAIN_LOG_EVERY=500 NUM_LAYERS=11 MODEL_DIM=512 NUM_HEADS=8 NUM_KV_HEADS=4
MLP_MULT=4 LOGIT_SOFTCAP=30 ROPE_BASE=10000 ROPE_DIMS=16 QK_GAIN_INIT=5 XSA_LAST_N=11 NUM_LOOPS=2 LOOP_START=3
LOOP_END=5 ENABLE_LOOPING_AT=0.35 PARALLEL_START_LAYER=8 GATE_WINDOW=12 SMEAR_GATE_ENABLED=1 SPARSE_ATTN_GATE_ENABLED=1
SPARSE_ATTN_GATE_SCALE=0.5 MATRIX_LR=0.026 TIED_EMBED_LR=0.03 SCALAR_LR=0.02 MUON_WD=0.095 EMBED_WD=0.085 ADAM_WD=0.02
MUON_MOMENTUM=0.97 MUON_MOMENTUM_WARMUP_START=0.92 MUON_MOMENTUM_WARMUP_STEPS=1500 MUON_BACKEND_STEPS=5 BETA1=0.9
BETA2=0.99 ADAM_EPS=1e-8 GRAD_CLIP_NORM=0.3 WARMDOWN_FRAC=0.85 MIN_LR=0.1 EMA_DECAY=0.9965 MATRIX_BITS=6 EMBED_BITS=7
ATTN_CLIP_SIGMAS=13 MLP_CLIP_SIGMAS=11.5 EMBED_CLIP_SIGMAS=14 GPTQ_CALIBRATION_BATCHES=16 GPTQ_RESERVE_SECONDS=0.5
LQER_ENABLED=1 LQER_RANK=4 LQER_TOP_K=3 LQER_ASYM_GROUP=64 GATED_ATTN_QUANT_GATE=1 TTT_ENABLED=1 TTT_LORA_RANK=80
TTT_LORA_ALPHA=144 TTT_LORA_LR=1e-4 TTT_CHUNK_SIZE=48 TTT_EVAL_SEQ_LEN=2048 TTT_BATCH_SIZE=64 TTT_BETA1=0 TTT_BETA2=0.99
TTT_WEIGHT_DECAY=0.5 TTT_WARM_START_A=1 TTT_K_LORA=1 TTT_O_LORA=1 TTT_MLP_LORA=1 PHASED_TTT_NUM_PHASES=3
GLOBAL_TTT_LR=0.001 GLOBAL_TTT_MOMENTUM=0.9 GLOBAL_TTT_CHUNK_TOKENS=32768 GLOBAL_TTT_GRAD_CLIP=1 VAL_DOC_FRACTION=1
"""
BAD = """
MODEL_DIM=520 NUM_KV_HEADS=3 MLP_MULT=1.01 ROPE_DIMS=15 ROPE_DIMS=66 GATE_WINDOW=513 LOOP_END=11 LOOP_START=6
TRAIN_BATCH_TOKENS=1001 TTT_CHUNK_SIZE=4096 MICRO_BATCH_TOKENS=1024 FP8=2 RUN_ID=../up RUN_ID=.hidden MODE=eval
MODE=sample MODE=test PRESET=huge ATTENTION=fast TIE_EMBEDDINGS=0 MATRIX_BITS=9 ITERATIONS=0 LN_SCALE=0
ENABLE_LOOPING_AT=1
"""


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def variables(text):
    return dict(pair.split("=") for pair in text.split())


def test_the_defaults_are_the_records_run():
    given = variables(RECORD)
    assert golf.given_settings(golf.Settings, [], given).keys() == {name.lower() for name in given}
    assert golf.load_settings([], given) == golf.load_settings([], {}) == golf.Settings()
    assert golf.Settings().max_artifact_bytes == 16_000_000


def test_flags_beat_variables_which_beat_the_preset():
    cfg = golf.load_settings(["--preset=tiny", "--iterations", "7"], variables("ITERATIONS=9 NUM_LAYERS=5"))
    assert (cfg.iterations, cfg.num_layers, cfg.model_dim, cfg.max_wallclock_seconds) == (7, 5, 64, 0)


def test_the_peers_other_names():
    assert golf.load_settings([], variables("VAL_BATCH_SIZE=4096")).val_batch_tokens == 4096
    assert golf.load_settings([], variables("VAL_BATCH_SIZE=4096 VAL_BATCH_TOKENS=64")).val_batch_tokens == 64
    assert golf.load_settings([], variables("TTT_EVAL_ONLY=1 RUN_ID=a")).mode == "eval"
    assert golf.load_settings([], variables("TIE_EMBEDDINGS=1")) == golf.Settings()


@pytest.mark.parametrize(
    "text, folder",
    [
        ("", "data/datasets/fineweb10B_sp8192_lossless_caps_caseops_v1_reserved"),
        ("CASEOPS_ENABLED=0", "data/datasets/fineweb10B_sp8192"),
        ("VOCAB_SIZE=1024 DATA_DIR=big", "big/datasets/fineweb10B_sp1024"),
        ("VOCAB_SIZE=1024 DATA_PATH=mine", "mine"),
    ],
)
def test_the_data_folder_follows_the_peers_layout(text, folder):
    assert golf.data_folder(golf.load_settings([], variables(text))) == Path(folder)


@pytest.mark.parametrize("pair", BAD.split())
def test_a_bad_setting_is_refused_by_name(pair):
    with pytest.raises(golf.UserError, match=pair.split("=")[0]):
        golf.load_settings([], variables(pair))


def test_every_default_is_an_allowed_value():
    for spec in fields(golf.Settings):
        for value in {spec.default, golf.TINY.get(spec.name)} - {None}:
            assert golf.parse_value(spec, str(value)) == value


def test_help_lists_every_setting_and_starts_nothing(job):
    text = " ".join(job.launch("--help").succeeded().stdout.split())
    for spec in fields(golf.Settings):
        assert f"--{spec.name.replace('_', '-')} {spec.name.upper()} {spec.metadata['meaning'].split()[0]}" in text
    assert "torchrun" in text and os.listdir(job.home) == ["data"]


def test_a_launch_takes_flags_and_warns_of_variables_that_do_nothing(job):
    printed = job.launch("--iterations=2", "--prequant-only=1", matrx_lr=0.5, compressor="brotli").succeeded().stdout
    assert job.result()["steps"] == 2 and "MATRIX_LR=0.026" in job.log()
    typo, unused = (line for line in printed.splitlines() if line.startswith("warning:"))
    assert "MATRX_LR" in typo and "did you mean MATRIX_LR?" in typo and "COMPRESSOR has no effect" in unused
