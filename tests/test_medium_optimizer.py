"""NorMuon and Adam against the published rules."""

import medium_reference as reference
import pytest
import torch
from medium_runs import BOS, distance, new_trainer, of_kind, scrambled_trainer, small_run, take_step
from runs import assert_identical

import train_gpt_medium as medium

NARROW = {"num_layers": 16, "model_dim": 16, "train_seq_len": 12}


def reference_gradients(weights, rows, moment, tied):
    leaves = {name: x.double().requires_grad_() for name, x in weights.items()}
    used = leaves | {"embedding": leaves["head"]} if tied else leaves
    arguments = (1, *moment.later), BOS, 2, *moment.sight
    sums, each = zip(*(reference.row_loss(used, torch.tensor(row), *arguments) for row in rows), strict=True)
    (sum(sums) / 8).backward()
    return {name: x.grad for name, x in leaves.items() if x.grad is not None}, torch.cat(each).mean().item()


def test_six_steps_follow_the_recipe_through_the_untying():
    """Each step of the reference starts from the script's state, so that rounding does not build up."""
    trainer, held = scrambled_trainer(**NARROW, batch_rows=2), {}
    for step, rows in enumerate(reference.rows_of_steps(trainer.documents.shards, BOS, 12, 2, [24] * 6)):
        changes = {"tokens": 48, "lr_scale": 1 + step / 5, "momentum": 0.85 + step / 50, "untied": step >= 2}
        moment, old = medium.schedule(trainer.run.cfg, step)._replace(**changes), trainer.state()
        grads, loss = reference_gradients(of_kind(old, "weights"), rows, moment, tied=step <= 3)
        assert take_step(trainer, step, **changes)[0] == pytest.approx(loss, abs=1e-5)
        new = trainer.state()

        for name, factors in reference.MUON.items():
            keys = [f"{kind}.{name}" for kind in ("weights", "momentum", "variance")]
            for i, grad in enumerate(grads.pop(name).flatten(0, 1)):
                before, after = ([state[key].flatten(0, 1)[i].double() for key in keys] for state in (old, new))
                numbers = factors[i % len(factors)], moment.lr_scale, moment.momentum
                weights, momentum, variance = reference.normuon(before[0], grad, *before[1:], *numbers)
                assert distance(after[1], momentum) < 1e-4 and distance(after[2], variance) < 1e-3, (step, name, i)
                assert distance(after[0] - before[0], weights - before[0]) < 5e-3, (step, name, i)

        for name, grad in grads.items():
            keys = [f"{kind}.{name}" for kind in ("weights", "mean", "square")]
            before, after = ([state[key].double() for key in keys] for state in (old, new))
            if step % 2 == 0:
                held[name] = grad
                assert_identical(after, before)
                continue
            both, number = held.pop(name) + grad, (step + 1) // 2
            weights, mean, square = reference.adam(name, before[0], both, *before[1:], number, moment.lr_scale)
            assert distance(after[1], mean) < 1e-4 and distance(after[2], square) < 1e-4, (step, name)
            assert distance(after[0] - before[0], weights - before[0]) < 1e-3, (step, name)

        for kind in ("weights", "mean", "square"):
            assert torch.equal(new[f"{kind}.embedding"], new[f"{kind}.head"]) == (step in (3, 4)) or step == 0
        assert torch.equal(trainer.whole_tables()["embedding"], trainer.model.head) == (step < 5)


@pytest.mark.parametrize("name", reference.ADAM)
def test_adams_rates_betas_and_cautious_decay(name):
    """Decay goes with the square of the rate, so it takes large weights to show."""
    expected = [torch.tensor([0.0, 1.0, -1.0, 1e6, -1e6]).repeat(8).double(), 0, 0]
    owner = medium.Adam(name, expected[0].clone())
    for number, lr_scale in enumerate((1.0, 1.52, 0.3), 1):
        start, grad = owner.weights.clone(), torch.randn(40) * torch.tensor([1, 1e-7]).repeat(20)
        owner.grad += 8 * grad
        owner.step(small_run(), number, lr_scale, torch.tensor(True))
        expected = reference.adam(name, start, grad.double(), *expected[1:], number, lr_scale)
        torch.testing.assert_close(owner.weights - start, expected[0] - start, rtol=1e-4, atol=1e-9)
        assert not owner.grad.any()


def test_normuon_decays_only_the_weights_that_its_update_shrinks():
    trainer = new_trainer()
    muon, moment = trainer.muons["mlp"], medium.schedule(trainer.run.cfg, 0)._replace(lr_scale=2.0, momentum=0.9)
    start, grad = muon.weights.normal_(std=50).double(), torch.randn_like(muon.weights)
    muon.step(grad.clone(), moment, torch.tensor(True))
    for i in range(6):
        expected = reference.normuon(start[0, i], grad[0, i].double(), 0, 0, (2, 4)[i % 2], 2.0, 0.9)[0]
        assert distance(muon.weights[0, i] - start[0, i], expected - start[0, i]) < 1e-4
