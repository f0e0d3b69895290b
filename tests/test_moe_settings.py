"""The defaults, and the rules between settings."""

import pytest

import train_moe as moe


def test_the_defaults_are_the_references():
    expected = {"rope_theta": 5e5, "balance_coeff": 0.01, "zloss_coeff": 0.001, "muon_momentum": 0.95, "seed": 42}
    expected |= {"beta1": 0.9, "beta2": 0.95, "weight_decay": 0.1, "grad_clip": 1, "max_wallclock_seconds": 53 * 3600}
    expected |= {"train_log_every": 10, "val_loss_every": 500, "checkpoint_every": 2000, "checkpoint_minutes": 30}
    expected |= {"fp8": False, "hub_repo": "", "hub_squash": False}
    assert {name: getattr(moe.load_settings([], {}), name) for name in expected} == expected


def test_a_flag_wins_over_a_variable_and_both_over_the_preset():
    cfg = moe.load_settings(["--midi-top-k=3"], {"PRESET": "tiny", "MIDI_TOP_K": "4", "N_MIDI_EXPERTS": "5"})
    assert cfg.tiers[1] == ("midi", 5, 32, 3) and cfg.max_wallclock_seconds == 0


@pytest.mark.parametrize(
    "text",
    [
        "D_MODEL=900",
        "N_KV_HEADS=3",
        "MICRO_BATCH_TOKENS=2047",
        "NANO_HIDDEN=20",
        "MIDI_TOP_K=25",
        "MACRO_TOP_K=0",
        "N_MACRO_EXPERTS=0",
        "MAX_LEN=1",
        "MUON_LR=nan",
        "BETA2=1",
        "ATTENTION=flex",
        "MODE=eval",
    ],
)
def test_a_bad_value_is_refused_by_name(text):
    name, value = text.split("=")
    with pytest.raises(moe.UserError, match=name):
        moe.load_settings([], {name: value})


@pytest.mark.parametrize("changes, words", [({"data_path": "nowhere"}, "no data at"), ({"d_model": 36}, "D_MODEL")])
def test_a_mistake_gets_one_message_and_writes_nothing(moe_job, changes, words):
    assert words in moe_job.launch(**changes).refusal() and not (moe_job.home / "logs").exists()
