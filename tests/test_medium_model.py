"""The medium model's initial values, its layers' roles, and what a token's loss may depend on."""

import math

import numpy as np
import pytest
import torch
from medium_runs import BOS, documents, new_trainer, of_kind, row_losses, scrambled_model, scrambled_trainer, take_step
from runs import assert_identical

import train_gpt_medium as medium


def test_initial_values():
    weights = of_kind(new_trainer(num_layers=16, model_dim=64, mixer_dim=64).state(), "weights")
    squares, wide = weights.pop("attention").view(16, 4, 64, 64), weights.pop("mlp").view(16, 2, -1, 64)
    uniform = [(x, 3**0.5 / 8) for x in squares[:, :3].flatten(0, 1)] + [(x, 3**0.5 / 16) for x in wide[:, 0]]
    for x, bound in uniform + [(x, 1 / 8) for x in weights.pop("mixer_in")]:
        assert 0.99 * bound < x.abs().max() <= bound and x.std() == pytest.approx(bound / 3**0.5, rel=0.03)
    assert not squares[:, 3].any() and not wide[:, 1].any()
    for name, deviation in {"head": 0.005, "second": 1}.items():
        x = weights.pop(name)
        assert x.std() == pytest.approx(deviation, rel=0.02) and x.abs().max() > 3 * deviation
    constants = {"carry": 1.05, "qkv_scale": 0.5, "o_scale": 1, "skip_gain": -1.5, "bigram_mix": 0.05}
    assert constants.keys() < weights.keys()
    for name, x in weights.items():
        assert (x == constants.get(name, 0)).all(), name


def test_the_seed_fixes_the_initial_values():
    first, again, other = (new_trainer(seed=seed).state() for seed in (1, 1, 2))
    assert_identical(again, first)
    for name in ("attention", "mlp", "head", "second", "mixer_in"):
        assert not torch.equal(other[f"weights.{name}"], first[f"weights.{name}"])


def test_the_full_model_has_the_published_sizes():
    cfg = medium.Settings(vocab_size=50257)
    with torch.device("meta"):
        model = medium.Model(cfg, medium.Ops(), torch.bfloat16)
    by_token = ["embedding", "second", *(f"value{i}" for i in range(5))]
    assert medium.table_sizes(cfg) == dict.fromkeys(by_token, 50304) | {"bigram": 251520}
    assert sum(x.numel() for x in (*model.attention, *model.mlp)) == 201_326_592
    assert model.head.shape == (50304, 1024) and model.mixer_in.shape == (2, 64, 1024)
    assert model.flops([1], medium.final_sight(cfg), 50304) == pytest.approx(1.517e9, rel=1e-3)


def test_the_roles_of_16_layers_are_the_published_ones():
    values = {first + i: f"value{i}" for first in (0, 11) for i in range(5)}
    assert medium.Roles.of(16) == ({0, 4, 11, 15}, values, [(9, 6), (10, 4), (11, 2)], 4, 11)


def test_with_any_number_of_layers_each_role_reads_an_earlier_layer():
    for layers in range(4, 65):
        roles = medium.Roles.of(layers)
        assert all(source < to < layers - 1 for to, source in roles.skips), layers
        assert roles.early < roles.anchor < layers - 1 and {0, layers - 1} <= roles.long, layers
        assert max(roles.values) == layers - 1 and len(roles.values) == 2 * len(set(roles.values.values())), layers


@pytest.mark.parametrize("layers", [4, 5, 6, 7, 9, 10])
def test_every_matrix_and_tensor_learns_with_other_numbers_of_layers(layers):
    trainer = scrambled_trainer(num_layers=layers)
    trainer.untied = 1
    assert all(math.isfinite(sum(take_step(trainer, step))) for step in range(2))
    state = trainer.state()
    assert all(x.any() for x in of_kind(state, "mean").values())
    assert all(x.flatten(2).any(2).all() for x in of_kind(state, "momentum").values())


@pytest.mark.parametrize("place", [1, 7, 12, 13, 30])
def test_a_token_changes_no_loss_before_its_own(place):
    scorer, row = scrambled_model(), documents(12, 2, 20)
    changed = row.copy()
    changed[place] = 5
    before, after = row_losses(*scorer, row), row_losses(*scorer, changed)
    torch.testing.assert_close(after[: place - 1], before[: place - 1], rtol=0, atol=1e-6)
    assert (after - before)[place - 1 : place + 1].abs().min() > 1e-4


@pytest.mark.parametrize("masked", [False, True])
def test_the_probabilities_of_all_last_targets_sum_to_one(masked):
    (run, model, tables), context = scrambled_model(), documents(4, 3)
    mask = torch.rand(512, 512) < 0.5 if masked else None
    rows = [np.append(context, target) for target in range(512)]
    losses = medium.token_losses(run, model, tables, medium.final_sight(run.cfg), rows, mask).view(512, -1)
    assert (-losses[:, -1].double()).exp().sum() == pytest.approx(1, abs=1e-5)
    torch.testing.assert_close(losses[:, :-1], losses[:1, :-1].expand(512, -1), rtol=0, atol=1e-5)
    assert losses[:, -1].isinf().any() == masked


def test_rows_that_share_a_pass_do_not_reach_each_other():
    run, model, tables = scrambled_model()
    rows = [documents(37), documents(9, 2, seed=1)[3:], documents(90, seed=2)]
    together = medium.token_losses(run, model, tables, medium.final_sight(run.cfg), rows, None)
    alone = torch.cat([row_losses(run, model, tables, row) for row in rows])
    torch.testing.assert_close(together, alone, rtol=0, atol=1e-5)


def test_a_document_reaches_the_next_only_by_its_last_token():
    """The smear, the bigram and the key shift look one token back, also over a boundary. Attention does not cross."""
    run, model, tables = scrambled_model()
    model.roles = model.roles._replace(long=set())  # a shifted key would carry what the last token attended to
    row = documents(37, 2, 90)
    changed = np.concatenate([documents(36, seed=1), row[36:]])
    before, after = (row_losses(run, model, tables, x) for x in (row, changed))
    assert_identical(after[37:], before[37:])
    assert row[37] == BOS and abs(after[36] - before[36]) > 1e-4


@pytest.mark.parametrize("change", [{"short": 2}, {"long": 4}, {"scale": 0.3}, {"frequencies": np.float32([0.5, 0.1])}])
def test_a_change_of_sight_takes_effect_at_once_and_leaves_nothing_behind(change):
    scorer, row = scrambled_model(), documents(40)
    sight = medium.sight_at(scorer[0].cfg, 0)
    first, changed, again = (row_losses(*scorer, row, x) for x in (sight, sight._replace(**change), sight))
    assert (changed - first).abs().max() > 1e-3
    assert_identical(changed, row_losses(*scrambled_model(), row, sight._replace(**change)))
    assert_identical(again, first)
