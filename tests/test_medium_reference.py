"""The medium model's losses and gradients against the published recipe."""

import medium_reference as reference
import pytest
import torch
from medium_runs import BOS, distance, documents, of_kind, row_losses, scrambled_trainer

import train_gpt_medium as medium

NARROW = {"num_layers": 16, "model_dim": 64, "num_heads": 4, "bigram_mult": 5}
ROWS = [documents(19, 2, 1, 30), documents(9, 43, seed=1)[4:]]  # the second starts inside a document


@pytest.mark.parametrize(("stage", "later"), [(0, (0.5, 0.2)), (1, (0.3, 0.0)), (11, (0.0, 0.0))])
def test_losses_and_all_gradients_agree(monkeypatch, stage, later):
    """The script is made to compute in float64 too, so that rounding hides nothing."""
    trainer = scrambled_trainer(**NARROW)
    trainer.untied, model, sight = 1, trainer.model, medium.sight_at(trainer.run.cfg, stage)
    weights = {name: x.double().requires_grad_() for name, x in of_kind(trainer.state(), "weights").items()}
    assert all(x.all() for x in weights.values())
    sums, each = zip(*(reference.row_loss(weights, row, (1, *later), BOS, 4, *sight) for row in ROWS), strict=True)
    sum(sums).backward()

    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)
    monkeypatch.setattr(medium, "matmul_fp32", torch.mm)
    model.mixer_start = torch.tensor(medium.MIXER_STARTS, dtype=torch.float64)[:, :, None]
    model.double().dtype, sight = torch.float64, sight._replace(frequencies=sight.frequencies.astype(float))
    tables, batch = (
        {name: x.double().requires_grad_() for name, x in trainer.whole_tables().items()},
        trainer.run.pack(ROWS),
    )
    total, losses = model.losses(model(batch, tables, sight), model.head, batch.targets, later)
    total.backward()
    assert total.item() == pytest.approx(sum(sums).item(), rel=1e-6)
    torch.testing.assert_close(losses.double(), torch.cat(each), rtol=0, atol=1e-9)
    grads = {name: x.grad for name, x in (*tables.items(), *model.named_parameters(recurse=False))}
    grads |= {name: torch.stack([stack.grad for stack in getattr(model, name)]) for name in reference.MUON}
    assert grads.keys() == weights.keys() == {*reference.ADAM, *reference.MUON}
    for name, grad in grads.items():
        assert distance(grad, weights[name].grad) < 1e-6, name
    for name in reference.MUON:  # so that no matrix hides behind larger ones
        assert max(map(distance, grads[name].flatten(0, 1), weights[name].grad.flatten(0, 1))) < 1e-6, name


def test_validation_agrees_while_the_embedding_is_the_head_at_its_small_initial_size():
    trainer = scrambled_trainer(**NARROW)
    trainer.tables["head"].weights.normal_(std=0.005)  # where the norm's epsilon counts
    trainer.publish()
    weights = {name: x.double() for name, x in of_kind(trainer.state(), "weights").items()}
    tied, sight = weights | {"embedding": weights["head"]}, medium.final_sight(trainer.run.cfg)
    expected = reference.row_loss(tied, ROWS[0], [1], BOS, 4, *sight)[1]
    losses = row_losses(trainer.run, trainer.model, trainer.whole_tables(), ROWS[0])
    torch.testing.assert_close(losses.double(), expected, rtol=0, atol=5e-6)
