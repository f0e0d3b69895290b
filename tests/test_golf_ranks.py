"""Neither the number of ranks nor the micro-batch changes a golf run, beyond rounding."""

import pytest
import torch
from golf_runs import Job, command, on_ranks, scramble, small_run
from runs import assert_identical, documents, execute

import train_gpt_golf as golf

RANKS = [1, 2, 3, pytest.param(4, marks=pytest.mark.slow)]


def two_steps(world, micro_batch_tokens=192):
    """From scrambled weights, so that every tensor has a gradient. The state, and each step's loss and norm."""
    trainer = golf.Trainer(
        small_run(world, micro_batch_tokens=micro_batch_tokens), golf.Rows([documents(*[23, 5, 40, 2, 17] * 5)], 24)
    )
    scramble(trainer.model)
    reports = [trainer.step(step, golf.Moment(1.0, 0.9, 0.5, bool(step)))[0].read() for step in range(2)]
    return trainer.state() | {"reports": torch.tensor(reports)}


def assert_same_update(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)  # a step moves a weight by about 1e-2


@pytest.mark.parametrize("ranks", RANKS)
def test_the_update_is_the_same_on_any_number_of_ranks(ranks):
    first, *others = on_ranks(ranks, two_steps)
    assert_same_update(first, two_steps(None))
    for other in others:
        assert_identical(other, first)


@pytest.mark.parametrize("tokens", [96, 16])
def test_the_update_is_the_same_with_a_smaller_micro_batch(tokens):
    assert_same_update(two_steps(None, tokens), two_steps(None))


def test_ranks_with_different_numbers_of_passes_make_the_same_update():
    assert_same_update(on_ranks(3, two_steps, 24)[0], two_steps(None))


@pytest.mark.parametrize("ranks", RANKS)
def test_a_whole_run_is_the_same_on_any_number_of_ranks(job, unbroken, ranks):
    job.train(ranks=ranks)
    assert dict(job.metrics("train_loss")) == pytest.approx(dict(unbroken.metrics("train_loss")), abs=1e-4)
    result, expected = job.result(), unbroken.result()
    assert result["ema_val_bpb"] == pytest.approx(expected["ema_val_bpb"], abs=1e-4)
    assert result["val_bpb"] == pytest.approx(expected["val_bpb"], abs=0.02)  # a weight may round the other way
    assert (result["val_tokens"], result["val_bytes"]) == (expected["val_tokens"], expected["val_bytes"])
    assert sum(line.startswith("final_exact") for line in job.log()) == 1


@pytest.mark.parametrize(
    "options",
    [{"ranks": 2}, {"ranks": 3}, {"micro_batch_tokens": 16}]
    + [pytest.param({"ranks": ranks}, marks=pytest.mark.slow) for ranks in (4, 9)],
    ids=str,
)
def test_an_artifact_scores_the_same_everywhere(finished, options):
    result, expected = finished.evaluate(**options), finished.result()
    assert abs(expected["val_bpb"] - expected["quantized_val_bpb"]) > 1e-3
    for name in ("val_loss", "val_bpb", "quantized_val_bpb", "val_tokens", "val_bytes"):
        assert result[name] == pytest.approx(expected[name], abs=1e-5), name


def test_more_ranks_than_rows_are_refused(job):
    assert "BATCH_ROWS" in job.launch(ranks=3, batch_rows=2).refusal()
    assert not job.folder.exists()


@pytest.mark.slow
def test_torchrun_launches_it(tmp_path, golf_data, unbroken):
    job = Job(tmp_path, golf_data)
    outcome = execute(command(ranks=2), job.home, job.variables()).succeeded()
    assert "ranks:2" in outcome.stdout and outcome.stdout.count("final_exact") == 1
    assert job.result()["ema_val_bpb"] == pytest.approx(unbroken.result()["ema_val_bpb"], abs=1e-4)
