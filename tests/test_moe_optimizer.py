"""Updates and the schedule against plain versions, and the warm-up."""

import math
from itertools import pairwise

import pytest
import torch
from moe_runs import (
    MOMENT,
    assert_close_by_size,
    named_gradients,
    random_rows,
    scrambled_trainer,
    take_step,
)
from runs import assert_identical

import train_moe as moe


def newton_schulz(direction):
    """What five rounds make of each singular value."""
    u, s, vh = torch.linalg.svd(direction, full_matrices=False)
    s = s / (s.norm(dim=-1, keepdim=True) + 1e-7)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return u * s[..., None, :] @ vh


@pytest.mark.parametrize("clip", [0, 1.0, 1e6])
def test_three_updates_equal_plain_muon_and_adamw(clip):
    trainer = scrambled_trainer(grad_clip=clip, weight_decay=0.5, muon_momentum=0.8, beta1=0.7, beta2=0.9)
    start = {name: x.double() for name, x in moe.copy_weights(trainer.model).items()}
    weights = {name: x.clone() for name, x in start.items()}
    scales = [x for name, x in weights.items() if name.endswith("scale")]
    decayed = [x for name, x in weights.items() if "router" in name or "embed" in name]
    groups = [{"params": scales, "weight_decay": 0}, {"params": decayed, "weight_decay": 0.5}]
    adamw = torch.optim.AdamW(groups, MOMENT.adamw_lr, (0.7, 0.9), 1e-8)
    momenta = {name: 0 for name in weights if "W_" in name or "attn." in name and name.endswith("weight")}
    for step in range(3):
        trainer.flat[:-2] = torch.randn(len(trainer.flat) - 2) * 10**step
        for muon in trainer.muons.values():
            muon.stack.all_grads.normal_(std=2**-step)
        for name, grad in named_gradients(trainer).items():
            weights[name].grad = grad.double()
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), clip or math.inf)
        adamw.step()
        for name in momenta:
            x, lr = weights[name], MOMENT.muon_lr
            momenta[name] = 0.8 * momenta[name] + x.grad
            update = newton_schulz(x.grad + 0.8 * momenta[name])
            x.copy_(x * (1 - lr * 0.5) - lr * 0.2 * max(x.shape[-2:]) ** 0.5 * update)
        assert trainer.update(MOMENT)[1].item() == pytest.approx(norm.item(), rel=1e-5)
    moved = {name: x - start[name] for name, x in moe.copy_weights(trainer.model).items()}
    assert_close_by_size(moved, {name: x - start[name] for name, x in weights.items()})
    assert not any(x.any() for x in named_gradients(trainer).values())


def test_a_step_takes_the_mean_over_the_targets_of_its_rows():
    trainer = scrambled_trainer(batch_rows=33)
    rows = [trainer.rows.row(index) for index in range(33)]
    expected = moe.score(trainer.run, trainer.model, rows, 16)
    assert len(rows[-1]) < 17 and take_step(trainer, noise=0, boost=0)[0] == pytest.approx(expected)


@pytest.mark.parametrize("tokens", [None, 16])
def test_the_warm_up_changes_no_state(tokens):
    warmed, cold = (scrambled_trainer(micro_batch_tokens=tokens) for _ in range(2))
    assert take_step(warmed) == take_step(cold)
    random_state = torch.get_rng_state()
    moe.warm_up(warmed)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_identical(warmed.state(), cold.state())
    assert take_step(warmed, 1) == take_step(cold, 1)
    assert_identical(warmed.state(), cold.state())


def test_validation_changes_no_state():
    trainer = scrambled_trainer()
    take_step(trainer)
    before, rows = trainer.state(), list(random_rows(3))
    assert moe.score(trainer.run, trainer.model, rows, 16) == moe.score(trainer.run, trainer.model, rows, 16)
    assert_identical(trainer.state(), before)
    assert not trainer.flat.any()


@pytest.mark.parametrize("step", [0, 1, 1999, 2000, 2001, 4999, 5001, 426_000, 849_999])
def test_the_full_schedule(step):
    cosine = 0.1 + 0.9 * (1 + math.cos(math.pi * (step - 2000) / 848_000)) / 2
    height = (step + 1) / 2000 if step < 2000 else cosine
    expected = 1e-3 * height, 5e-4 * height, 0.1 * (step < 5000), 0.3 * max(0, 1 - step / 5000)
    assert moe.schedule(moe.Settings(), step, step / 850_000) == pytest.approx(expected)


def test_a_run_that_the_clock_will_end_has_the_schedule_of_that_many_steps():
    for step in (1, 99, 101, 249, 251, 1000, 1999):
        by_steps = moe.schedule(moe.Settings(iterations=2000), step, step / 2000)
        assert moe.schedule(moe.Settings(), step, step / 2000) == pytest.approx(by_steps)


def test_a_short_run_shrinks_the_spans():
    moments = [moe.schedule(moe.Settings(iterations=420), step, step / 420) for step in range(420)]
    rates = [moment.muon_lr for moment in moments]
    assert rates[:21] == pytest.approx([1e-3 * step / 21 for step in range(1, 22)])
    assert all(a > b for a, b in pairwise(rates[21:])) and rates[-1] == pytest.approx(1e-4, rel=1e-3)
    assert sum(moment.noise > 0 for moment in moments) == sum(moment.boost > 0 for moment in moments) == 53


def test_spans_of_zero_switch_their_parts_off():
    cfg = moe.Settings(warmup_steps=0, router_noise_steps=0, macro_warmup_steps=0, iterations=1)
    assert moe.schedule(cfg, 0, 0) == pytest.approx((1e-3, 5e-4, 0, 0))
