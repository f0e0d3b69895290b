"""Neither the number of ranks nor the micro-batch changes a binary run, beyond rounding."""

import pytest
import torch
from binary_runs import (
    RANKS,
    SCRIPT,
    SWITCHING,
    Job,
    assert_same_update,
    command,
    on_ranks,
    parsed,
    scrambled_trainer,
    take_step,
)
from runs import assert_identical, execute

import train_gpt_binary as binary

OPTIONS = [
    "GRAD_CLIP_NORM=0.5 UNTIE_AT_FRACTION=0.5 TIE_EMBEDDINGS=2 EMBED_RANK=6 BIGRAM_HASH=1 REFINER=1 MTP_HEADS=2 EMA=1",
    "MATRIX_OPTIMIZER=adamw WEIGHT_TYPE=ternary ATTN_PROJ_TYPE=tversky TVERSKY_FEATURE_POOLS=2 LOGIT_HEAD_TYPE=tversky",
]


def steps(world, micro_batch_tokens=None):
    """For each set of options, the state after two steps, with each one's loss and norm.

    Only the second moves the weights, because a weight that differs in its last digit may round the other way.
    """
    states = []
    for option in ("", *OPTIONS):
        trainer = scrambled_trainer(world, **parsed(option), micro_batch_tokens=micro_batch_tokens, adam_eps=1e-4)
        cfg = trainer.run.cfg
        reports = [take_step(trainer, lr_scale=0.0, length=8, tokens=128)]
        reports.append(take_step(trainer, untied=cfg.untie_at_fraction > 0, averaging=cfg.ema))
        states.append(trainer.state() | {"reports": torch.tensor(reports)})
    return states


@pytest.fixture(scope="module")
def alone():
    return steps(None)


@pytest.mark.parametrize("ranks", RANKS)
def test_the_update_is_the_same_on_any_number_of_ranks(alone, ranks):
    first, *others = on_ranks(ranks, steps)
    for actual, expected in zip(first, alone, strict=True):
        assert_same_update(actual, expected)
    assert_identical(others, [first] * (ranks - 1))


@pytest.mark.parametrize("ranks, tokens", [(None, 128), (None, 48), (3, 32)])
def test_the_update_is_the_same_with_a_smaller_micro_batch(alone, ranks, tokens):
    """With three ranks, the last has fewer passes than the others."""
    states = on_ranks(ranks, steps, tokens)[0] if ranks else steps(None, tokens)
    for actual, expected in zip(states, alone, strict=True):
        assert_same_update(actual, expected)


def trained_and_stored(world, option):
    trainer = scrambled_trainer(world, **parsed(option))
    take_step(trainer, untied=trainer.run.cfg.untie_at_fraction > 0)
    stored, _ = binary.unpack_artifact(binary.pack_artifact(binary.final_codes(trainer), {}), SCRIPT)
    decoded = binary.decoded_model(trainer.run, stored, trainer.model.untied).state_dict()
    return {name: trainer.model.state_dict()[name] for name in decoded}, dict(decoded)


@pytest.mark.parametrize("ranks, option", [(2, OPTIONS[0]), (3, OPTIONS[1])], ids=["untied", "tversky"])
def test_every_rank_holds_the_weights_that_are_stored(ranks, option):
    by_rank = on_ranks(ranks, trained_and_stored, option)
    assert_identical([weights for pair in by_rank for weights in pair], [by_rank[0][0]] * 2 * ranks)


@pytest.mark.parametrize("ranks", [*RANKS[1:], pytest.param(8, marks=pytest.mark.slow)])
def test_a_whole_run_on_several_ranks(binary_job, binary_unbroken, ranks):
    job, expected = binary_job.train(ranks=ranks), binary_unbroken
    for name in ("train_loss", "grad_norm"):
        assert job.metrics(name)[0] == pytest.approx(expected.metrics(name)[0], rel=1e-5)
    assert_identical(job.state()["counts"], expected.state()["counts"])
    assert job.metrics("val_bpb") == [(8, job.result()["roundtrip_val_bpb"])]
    assert job.result()["val_bpb"] == pytest.approx(expected.result()["val_bpb"], abs=0.02)  # signs may have flipped
    assert len(job.lines("final_exact")) == 1 and f" ws:{ranks} " in job.lines("params:")[0]


@pytest.mark.parametrize(
    "options", [{"ranks": 2}, {"ranks": 3}, {"micro_batch_tokens": 16}, {"val_batch_size": 256}], ids=str
)
def test_an_artifact_scores_the_same_everywhere(binary_finished, options):
    result, expected = binary_finished.evaluate(sliding_batch_size=3, **options), binary_finished.result()
    for name in ("val_loss", "val_bpb", "roundtrip_val_bpb", "val_tokens", "val_bytes"):
        assert result[name] == pytest.approx(expected[name], abs=1e-6), name


def test_more_ranks_than_rows_are_refused(binary_job):
    assert "BATCH_ROWS" in binary_job.launch(ranks=3, batch_rows=2).refusal()
    assert not binary_job.folder.exists()


@pytest.mark.slow
def test_torchrun_launches_it(tmp_path, golf_data):
    job = Job(tmp_path, golf_data)
    outcome = execute(command(ranks=2), job.home, job.variables(**SWITCHING)).succeeded()
    assert "ranks:2" in outcome.stdout and outcome.stdout.count("final_exact") == 1
    assert_identical(job.state(), Job(tmp_path / "forked", golf_data).train(ranks=2, **SWITCHING).state())
