"""TAIL_AVERAGING against a plain version of the published blend."""

import pytest
import torch
from medium_runs import distance, new_trainer, of_kind, on_ranks, scrambled_trainer, take_step
from runs import assert_identical


def average(history, rate):
    result = history[0].double()
    for x in history[1:]:
        result = (1 - rate) * result + rate * x.double()
    return result


def blended(history, role, hurry):
    """One matrix or table, from its values after each averaged step."""
    last = result = history[-1].double()
    if role in ("v", "o", "up", "down", "value0", "value1"):
        result = average(history[::4], hurry * 4 / 53)
    share = {"head": 0.65, "embedding": 0.65, "q": 0.55, "k": 0.55, "v": 0.35, "o": 0.35, "up": 0.35, "down": 0.35}
    result = result + share.get(role, 0) * (average(history, hurry * 2 / (298 + 1)) - result)
    return result * last.norm() / result.norm() if role in ("q", "k", "v", "o", "up", "down") else result


@pytest.mark.parametrize(("iterations", "hurry"), [(4150, 1), (8300, 1), (830, 5)])
def test_the_blend(iterations, hurry):
    trainer, history = scrambled_trainer(tail_averaging=True, iterations=iterations), []
    for step in range(22):
        for name, x, *_ in trainer.parts():
            x += 0.1 * torch.randn_like(x) * name.startswith("weights.")
        trainer.tail.add(step)
        history.append(of_kind(trainer.state(), "weights"))
    trainer.tail.blend()
    for name, x in of_kind(trainer.state(), "weights").items():
        if roles := {"attention": "qkvo", "mlp": ("up", "down")}.get(name):
            matrices = zip(*(state[name].flatten(0, 1) for state in history), strict=True)
            expected = torch.stack([blended(each, roles[i % len(roles)], hurry) for i, each in enumerate(matrices)])
        else:
            expected = blended([state[name] for state in history], name, hurry)
        torch.testing.assert_close(x.double(), expected.view_as(x), rtol=0, atol=5e-6, msg=name)


def test_it_keeps_no_averages_when_it_is_off():
    assert not of_kind(new_trainer().state(), "slow") and of_kind(new_trainer(tail_averaging=True).state(), "slow")


def averaged(world, state=None, steps=range(6)):
    """The state before and after the blend, at the full recipe's rates."""
    trainer = scrambled_trainer(world, tail_averaging=True, iterations=4150)
    if state:
        trainer.load(state)
    for step in steps:
        take_step(trainer, step, tokens=32, averaging=True, untied=True)
    before = trainer.state()
    trainer.tail.blend()
    return before, trainer.state()


def test_the_averages_resume_to_the_bit():
    assert_identical(averaged(None, averaged(None, steps=range(2))[0], range(2, 6)), averaged(None))


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_blend_is_the_same_on_any_number_of_ranks(ranks):
    before, after = averaged(None)
    torch.testing.assert_close(on_ranks(ranks, averaged, before, [])[0][1], after, rtol=0, atol=1e-6)
    assert distance(after["weights.attention"], before["weights.attention"]) > 1e-3


def test_only_the_finished_model_changes(medium_job, medium_unbroken):
    loss = medium_job.train(tail_averaging=True).result()["val_loss"]
    assert medium_job.metrics("train_loss") == medium_unbroken.metrics("train_loss")
    saved, plain = (torch.stack(list(job.saved()[1].mlp)) for job in (medium_job, medium_unbroken))
    assert distance(saved, plain) > 1e-3 and medium_job.evaluate()["val_loss"] == loss
    assert_identical(saved, medium_job.state()["weights.mlp"])
