"""The medium track's defaults, its rules for settings, and that each setting of the recipe has an effect."""

from dataclasses import fields

import pytest
import torch
from medium_runs import scrambled_trainer, take_step

import train_gpt_medium as medium


def test_the_defaults_are_the_published_recipe():
    cfg = medium.load_settings([], {})
    assert (cfg.batch_rows, cfg.train_seq_len, cfg.val_seq_len, cfg.val_tokens) == (8, 4096, 262144, 10485760)
    assert (cfg.num_heads, cfg.val_loss_every, cfg.max_wallclock_seconds, cfg.fp8) == (8, 250, 0, True)
    assert not cfg.mask_impossible


def test_flags_win_over_variables_and_those_over_the_preset():
    cfg = medium.load_settings(["--iterations", "7"], {"PRESET": "tiny", "ITERATIONS": "9", "NUM_LAYERS": "8"})
    assert (cfg.iterations, cfg.num_layers, cfg.model_dim) == (7, 8, medium.TINY["model_dim"])


@pytest.mark.parametrize(
    "given",
    [
        *("NUM_HEADS=1", "NUM_HEADS=3 MODEL_DIM=48", "MODEL_DIM=1000", "NUM_LAYERS=3", "TRAIN_BATCH_TOKENS=1000"),
        *("BATCH_ROWS=3", "EXTENSION_STEPS=4150", "ITERATIONS=0", "CHECKPOINT_EVERY=5"),
        *("MODE=eval", "MODE=sample", "HELLASWAG=hub", "COOLDOWN_FRAC=0", "MUON_LR=nan", "ADAM_LR=-1", "RUN_ID=a/b"),
        *("ATTENTION=fast", "TAIL_AVERAGING=yes", "WINDOW_BLOCK=0", "VAL_SEQ_LEN=0", "MUON_MOMENTUM=1.5"),
    ],
)
def test_a_bad_setting_is_refused_by_name(given):
    with pytest.raises(medium.UserError, match=given.split("=")[0]):
        medium.load_settings([], dict(pair.split("=") for pair in given.split()))


def test_help_lists_every_setting(medium_job):
    text = medium_job.launch("--help").succeeded().stdout
    assert [spec.name for spec in fields(medium.Settings) if f"--{spec.name.replace('_', '-')} " not in text] == []


@pytest.mark.parametrize(
    "change",
    [
        *({"muon_lr": 0.03}, {"muon_wd": 0}, {"muon_momentum": 0.5}, {"muon_beta2": 0.5}, {"adam_lr": 0.002}),
        *({"adam_wd": 0}, {"min_lr": 0.5}, {"cooldown_frac": 0.1}, {"extension_steps": 2}, {"train_seq_len": 9}),
    ],
    ids=str,
)
def test_a_setting_of_the_recipe_changes_the_weights(change):
    trainers = [scrambled_trainer(iterations=4, **changes) for changes in ({}, change)]
    for trainer in trainers:
        for step in range(4):
            take_step(trainer, step, tokens=64)
    assert not torch.equal(*(trainer.model.head for trainer in trainers))
