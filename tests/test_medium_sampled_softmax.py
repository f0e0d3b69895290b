"""SAMPLED_SOFTMAX: a row's loss is taken over its targets and a sweep of other classes."""

import medium_reference as reference
import numpy as np
import pytest
import torch
from medium_runs import BOS, distance, documents, of_kind, scrambled_trainer, take_step

import train_gpt_medium as medium


@pytest.mark.parametrize("count", [10240, 14336, 24576])
def test_the_classes_are_the_targets_and_then_the_sweep(count):
    row = documents(3000, ids=50257)
    targets, classes = set(row[1:].tolist()), medium.sampled_classes(row, count / 50304, 50304, 0).tolist()
    others = [x for x in (20011 * k % 50304 for k in range(50304)) if x not in targets]
    assert sorted(classes) == sorted([*targets, *others[: count - len(targets)]])


def test_a_few_rows_in_turn_cover_the_vocabulary():
    row = documents(1)  # without targets, which would take places
    seen = np.concatenate([medium.sampled_classes(row, 10240 / 50304, 50304, 33200 + number) for number in range(5)])
    assert set(seen.tolist()) == set(range(50304))


@pytest.mark.parametrize(("distinct", "count"), [(300, 384), (500, 512), (512, 512)])
def test_a_row_with_more_targets_than_the_share_gets_them_all_and_some_others(distinct, count):
    classes = medium.sampled_classes(np.arange(-1, distinct), 0.2, 512, 3).tolist()
    assert len(classes) == len(set(classes)) == count and set(range(distinct)) <= set(classes)


def test_the_loss_and_the_heads_gradient_are_those_of_a_softmax_over_each_rows_classes():
    trainer = scrambled_trainer(num_layers=16, sampled_softmax=True, batch_rows=2)
    trainer.untied, moment, losses = 1, medium.schedule(trainer.run.cfg, 0), []
    weights = {name: x.double().requires_grad_() for name, x in of_kind(trainer.state(), "weights").items()}
    (rows,) = reference.rows_of_steps(trainer.documents.shards, BOS, 48, 2, [32])
    for number, row in enumerate(map(torch.tensor, rows)):
        classes = torch.from_numpy(medium.sampled_classes(row.numpy(), moment.class_share, 512, number))
        z = reference.logits(weights, row[:-1], BOS, 2, *moment.sight)
        terms = [z[: 32 - k, classes].logsumexp(1) - z[range(32 - k), row[1 + k :]] for k in range(3)]
        (terms[0].sum() + 0.5 * terms[1].sum() + 0.25 * terms[2].sum()).backward()
        losses.append(terms[0].mean().item())
    assert take_step(trainer, 0)[0] == pytest.approx(sum(losses) / 2, abs=1e-5)
    assert 128 < trainer.model.head.grad.any(1).sum() <= 256
    assert distance(trainer.model.head.grad, weights["head"].grad) < 1e-5


def test_a_run_starts_on_128_classes_and_validates_on_all(medium_job, medium_unbroken):
    medium_job.train(sampled_softmax=True, val_loss_every=12)
    assert medium_job.metrics("train_loss")[0][1] == pytest.approx(np.log(128), abs=0.03)
    assert medium_job.metrics("val_loss")[0][1] == pytest.approx(np.log(512), abs=0.03)
    assert medium_job.evaluate(sampled_softmax=0)["val_loss"] == medium_job.result()["val_loss"]
