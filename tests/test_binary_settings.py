"""The binary script's defaults, presets, rules between settings, and its peer's variables."""

import os
from dataclasses import fields, replace

import pytest
from binary_runs import parsed, variables

import train_gpt_binary as binary

# The binary record's run, and its script's defaults for what it did not set.
RECORD = """
SEED=42 COMPILE_MODE=default ITERATIONS=50000 MAX_WALLCLOCK_SECONDS=0 WARMUP_STEPS=5 WARMDOWN_FRACTION=0.2
TRAIN_BATCH_TOKENS=524288 TRAIN_SEQ_LEN=1024 SEQ_LEN_START=0 SEQ_SCHEDULE_FRACTION=0.33 BATCH_TOKENS_START=0
BATCH_SCHEDULE_FRACTION=0.33 VAL_BATCH_SIZE=524288 VAL_LOSS_EVERY=0 VAL_MAX_TOKENS=0 TRAIN_LOG_EVERY=500
CHURN_LOG_EVERY=1000 NUM_LAYERS=15 MODEL_DIM=768 NUM_HEADS=8 NUM_KV_HEADS=4 MLP_MULT=4 MLP_GROUPS=0 ACTIVATION=relu2
BITNET_GROUP_SIZE=128 FP_STORAGE=FP8 EMBED_DIM=254 EMBED_RANK=0 TIE_EMBEDDINGS=1 TIED_EMBED_INIT_STD=0.005
UNTIE_AT_FRACTION=0 BIGRAM_HASH=0 SMEAR=1 ROPE_BASE=5000 ROPE_TYPE=yarn YARN_MAX_LEN=2048 LOGIT_SOFTCAP=10
SOFTCAP_TYPE=poly QK_GAIN_INIT=2.25 TRAINING_DEPTH_RECURRENCE=0 EVAL_DEPTH_RECURRENCE=0 MTP_HEADS=0 DIFF_ATTN=0
REFINER=0 REFINER_KERNEL=3 ATTN_PROJ_TYPE=standard LOGIT_HEAD_TYPE=standard TVERSKY_NUM_FEATURES=16
TVERSKY_FEATURE_POOLS=0 TVERSKY_MEMBERSHIP=sigmoid MATRIX_OPTIMIZER=muon MATRIX_LR=0.04 MUON_WD=0 MUON_MOMENTUM=0.95
MUON_MOMENTUM_WARMUP_START=0.85 MUON_MOMENTUM_WARMUP_STEPS=500 MUON_BACKEND_STEPS=3 ADAM_LR=0.001 ADAM_WD=0.05
TIED_EMBED_LR=0.02 EMBED_LR=0.6 SCALAR_LR=0.02 HEAD_LR=0.008 CORR_WEIGHT_LR=0.05 BETA1=0.9 BETA2=0.95 ADAM_EPS=1e-8
GRAD_CLIP_NORM=0 EMA=0 EMA_DECAY=0.995 EMA_START_FRACTION=0.5 SLIDING_EVAL=1 SLIDING_EVAL_STRIDE=16
SLIDING_BATCH_SIZE=256 TEMP_SCALING=1
"""
TERNARY = "NUM_LAYERS=10 SMEAR=0 ITERATIONS=10000 MAX_WALLCLOCK_SECONDS=599 TRAIN_LOG_EVERY=1000 CHURN_LOG_EVERY=0"
# The first variable of each is the one that the message must name.
BAD = """
FP_STORAGE=fp8, ACTIVATION=rleu, MATRIX_OPTIMIZER=adam, ROPE_TYPE=ntk, SOFTCAP_TYPE=none, WEIGHT_TYPE=int4,
SCALE_BITS=4, ATTN_PROJ_TYPE=linear, LOGIT_HEAD_TYPE=tied, TVERSKY_MEMBERSHIP=step, COMPILE_MODE=fast, SMEAR=2,
TIE_EMBEDDINGS=3, BITNET_GROUP_SIZE=0, MODEL_DIM=776, NUM_KV_HEADS=3, MLP_GROUPS=5, TRAIN_BATCH_TOKENS=1024,
BATCH_TOKENS_START=1000, MICRO_BATCH_TOKENS=1023, MICRO_BATCH_TOKENS=1024 SEQ_LEN_START=2048, MTP_HEADS=1024,
MTP_HEADS=4 SEQ_LEN_START=4, SLIDING_EVAL_STRIDE=1025, SLIDING_EVAL_STRIDE=0, UNTIE_AT_FRACTION=1,
UNTIE_AT_FRACTION=0.5 TIE_EMBEDDINGS=0, UNTIE_AT_FRACTION=0.5 LOGIT_HEAD_TYPE=tversky, TVERSKY_FEATURE_POOLS=16,
TIE_EMBEDDINGS=2 LOGIT_HEAD_TYPE=tversky, TVERSKY_NUM_FEATURES=0 LOGIT_HEAD_TYPE=tversky VOCAB_SIZE=8192,
MODE=eval, MODE=sample, PRESET=huge, RUN_ID=../up, ITERATIONS=0
"""


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_defaults_are_the_binary_records_run():
    assert parsed(RECORD).keys() == {name.lower() for name in variables(RECORD)}
    cfg = binary.load_settings([], {})
    assert cfg == binary.load_settings([], variables(RECORD))
    assert (cfg.weight_type, cfg.batch_rows, cfg.max_artifact_bytes) == ("binary", 8, 16_000_000)


def test_the_ternary_preset_is_the_ternary_records_run():
    record = binary.load_settings([], variables(RECORD) | variables(TERNARY))
    assert binary.load_settings([], {"PRESET": "ternary"}) == replace(record, weight_type="ternary", preset="ternary")


def test_the_peers_other_variables():
    text = "DATA_PATH=a TOKENIZER_PATH=b VOCAB_SIZE=8192 RUN_ID=c CHECKPOINT_EVERY=7 CHECKPOINT_DIR=d"
    cfg = binary.load_settings([], variables(text))
    assert {name: str(getattr(cfg, name.lower())) for name in variables(text)} == variables(text)


def test_flags_beat_variables_which_beat_the_preset():
    cfg = binary.load_settings(["--preset=tiny", "--iterations", "7"], variables("ITERATIONS=9 NUM_LAYERS=5"))
    assert (cfg.iterations, cfg.num_layers, cfg.model_dim, cfg.max_wallclock_seconds) == (7, 5, 64, 0)


@pytest.mark.parametrize("text", [text.strip() for text in BAD.split(",")])
def test_a_bad_setting_is_refused_by_name(text):
    with pytest.raises(binary.UserError, match=text.split("=")[0]):
        binary.load_settings([], variables(text))


def test_the_stride_is_free_when_nothing_slides():
    assert binary.load_settings([], variables("TRAIN_SEQ_LEN=8 SLIDING_EVAL=0")).sliding_eval_stride == 16


def test_every_default_is_an_allowed_value():
    for spec in fields(binary.Settings):
        for value in {spec.default, binary.TINY.get(spec.name), binary.TERNARY.get(spec.name)} - {None}:
            assert binary.parse_value(spec, str(value)) == value


def test_help_lists_every_setting_and_starts_nothing(binary_job):
    text = " ".join(binary_job.launch("--help").succeeded().stdout.split())
    for spec in fields(binary.Settings):
        assert f"--{spec.name.replace('_', '-')} {spec.name.upper()} {spec.metadata['meaning'].split()[0]}" in text
    assert "torchrun" in text and os.listdir(binary_job.home) == ["data"]


def test_a_launch_takes_flags_and_warns_of_typos(binary_job):
    assert binary_job.train("--iterations=2", smaer=0).result()["steps"] == 2
    assert binary_job.lines("warning:") == ["warning: SMAER is not a setting and is ignored; did you mean SMEAR?"]
