"""The update does not depend on how rows are dealt to ranks and passes."""

import pytest
from moe_runs import assert_close_by_size, on_ranks, random_rows, scrambled_trainer, take_step
from runs import assert_identical, cpu_world

import train_moe as moe

# The second group has one layer, so its macro stacks have fewer experts than there are ranks.
RAGGED = {"n_layers": 5, "n_macro_experts": 2, "balance_coeff": 0.5}


def two_steps(world, changes):
    """Small rates keep rounding from changing the second step's choice of experts."""
    trainer = scrambled_trainer(world, **RAGGED | changes)
    moe.warm_up(trainer)
    start = trainer.state()
    figures = [x for step in (2, 3) for x in (*take_step(trainer, step, adamw_lr=1e-3), trainer.aux.item())]
    figures.append(moe.score(trainer.run, trainer.model, list(random_rows(2)), 16))
    return figures, start, trainer.state(), moe.copy_weights(trainer.model)


@pytest.fixture(scope="module")
def alone():
    return two_steps(cpu_world(), {})


def assert_same_steps(actual, expected):
    assert actual[0] == pytest.approx(expected[0], rel=1e-5)
    for part, right in zip(actual[1:], expected[1:], strict=True):
        assert_close_by_size(part, right)


@pytest.mark.parametrize("ranks, tokens", [(1, None), (2, 80), (3, 48), pytest.param(4, 16, marks=pytest.mark.slow)])
def test_any_number_of_ranks_takes_the_same_steps(alone, ranks, tokens):
    first, *others = on_ranks(ranks, two_steps, {"micro_batch_tokens": tokens})
    assert_same_steps(first, alone)
    for figures, *_, weights in others:
        assert figures == first[0]
        assert_identical(weights, first[-1])


@pytest.mark.parametrize("tokens", [16, 90])
def test_a_smaller_micro_batch_takes_the_same_steps(alone, tokens):
    assert_same_steps(two_steps(cpu_world(), {"micro_batch_tokens": tokens}), alone)


@pytest.mark.parametrize("tokens, sizes", [(16, [1] * 11), (90, [3, 4, 4]), (96, [5, 6]), (4096, [11])])
def test_passes_hold_each_row_once_and_fit(tokens, sizes):
    parts = [range(11)[part] for part in scrambled_trainer(micro_batch_tokens=tokens).run.passes(11, 16)]
    assert [len(part) for part in parts] == sizes and [row for part in parts for row in part] == list(range(11))


def test_more_ranks_than_rows_are_refused(moe_job):
    assert "3 ranks cannot share 2 rows" in moe_job.launch(ranks=3, batch_rows=2).refusal()
