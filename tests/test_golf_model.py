"""The golf model's sizes, initial values and layer orders, and what each token can see."""

import numpy as np
import pytest
import torch
from golf_runs import packed, scrambled_model, small_run
from runs import assert_identical, documents

import train_gpt_golf as golf


@pytest.fixture(scope="module")
def full():
    model = golf.Model(golf.Settings(vocab_size=8192), golf.Ops(), torch.float32).requires_grad_(False)
    model.initialise()
    return model


def test_the_default_model_has_the_records_size(full):
    assert sum(x.numel() for x in full.parameters()) == 35_945_671
    shapes = [tuple(getattr(full, name).shape[1:]) for name in ("q", "k", "v", "o", "up", "down")]
    assert shapes == [(512, 512), (256, 512), (256, 512), (512, 512), (2048, 512), (512, 2048)]


def test_initial_values(full):
    constants = dict.fromkeys(["o", "down", "reread", "head_gate", "skip_gate", "smear_vector", "smear_gain"], 0)
    constants |= dict.fromkeys(["attn_scale", "mlp_scale", "keep", "skip_weight", "lane_mix"], 1)
    constants |= {"q_gain": 5, "lane_carry": 1.1015625}
    weights = dict(full.named_parameters())
    assert weights.keys() - constants.keys() == {"embedding", "q", "k", "v", "up"}
    assert {name: weights[name].unique().item() for name in constants} == constants
    assert full.embedding.std().item() == pytest.approx(0.005, rel=0.005)
    for matrix in (*full.q, *full.k, *full.v, *full.up.mT):
        torch.testing.assert_close(matrix @ matrix.T, torch.eye(len(matrix)), rtol=0, atol=2**-8)  # bf16's precision
    assert len({matrix[0, :8].sum().item() for matrix in (*full.k, *full.v)}) == 22
    assert all(torch.equal(x, x.bfloat16().float()) for x in weights.values())


def test_the_seed_alone_decides_the_initial_weights():
    first, same, other = (small_run(seed=seed).new_model() for seed in (1, 1, 2))
    for model in (first, same, other):
        model.initialise()
    assert_identical(first.state_dict(), same.state_dict())
    assert not torch.equal(first.embedding, other.embedding) and not torch.equal(first.up, other.up)


def test_layer_orders():
    assert golf.layer_order(golf.Settings(), looped=False) == list(range(11))
    assert golf.layer_order(golf.Settings(), looped=True) == [0, 1, 2, 3, 4, 5, 3, 4, 5, 3, 4, 5, 6, 7, 8, 9, 10]
    assert golf.layer_order(golf.Settings(num_loops=0), looped=True) == list(range(11))


@pytest.mark.parametrize("looped, mega_flops", [(False, 261), (True, 390)])
def test_flops_equal_the_records(full, monkeypatch, looped, mega_flops):
    monkeypatch.setattr(full, "looped", looped)
    assert round(full.flops([1349]) / 1349 / 1e6) == mega_flops  # a token sees 675 keys on average


def test_the_looping_switch_changes_the_output_both_ways():
    model, batch, losses = scrambled_model(small_run()), packed(documents(30), 16), []
    for model.looped in (False, True, False):
        losses.append(model.loss(batch)[1])
    assert (losses[0] - losses[1]).abs().mean() > 0.01
    assert_identical(losses[2], losses[0])


@pytest.mark.parametrize("longest", [128, 16])
def test_no_document_reaches_the_next(longest):
    model, row = scrambled_model(small_run(train_seq_len=128)), documents(37, 2, 90)
    changed = np.concatenate([documents(37, seed=1), row[37:]])
    before, after = (model.loss(packed(tokens, longest))[1] for tokens in (row, changed))
    assert (before[:37] != after[:37]).sum() > 30
    assert_identical(after[37:], before[37:])
    torch.testing.assert_close(model.loss(packed(row[39:], longest))[1], before[39:])


def test_segments_start_at_documents_and_after_the_longest_length():
    row = documents(7, 1, 9, 3)[2:]
    pieces = golf.cut(row, 1, 4)
    assert [len(piece.inputs) for piece in pieces] == [4, 1, 1, 4, 4, 1, 2]
    assert np.concatenate([piece.inputs for piece in pieces]).tolist() == row[:-1].tolist()
    assert np.concatenate([piece.targets for piece in pieces]).tolist() == row[1:].tolist()
    assert [len(piece.inputs) for piece in golf.cut(row, 1, 8, at_documents=False)] == [8, 8, 1]
