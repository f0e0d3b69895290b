"""The schedule, and the training step against Muon and AdamW written plainly."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from golf_runs import packed, scramble, small_run
from medium_reference import POLAR_EXPRESS
from runs import assert_identical, documents
from test_golf_reference import NARROW, distance, in_float64, reference_losses

import train_gpt_golf as golf

STREAM = documents(*[23, 5, 40, 2, 17] * 10)
MOMENT = golf.Moment(lr_scale=1.0, momentum=0.9, ema_decay=0.5, looped=True)


@pytest.mark.parametrize(
    "step, lr_scale, momentum, looped",
    [
        (0, 1, 0.92, False),
        (750, 1, 0.945, False),
        (1500, 0.7 / 0.85, 0.97, False),
        (1749, 0.6502 / 0.85, 0.97, False),
        (1750, 0.65 / 0.85, 0.97, True),
        (4500, 0.1 / 0.85, 0.97, True),
        (4999, 0.1, 0.97, True),
    ],
)
def test_a_full_run_has_the_published_schedule(step, lr_scale, momentum, looped):
    assert golf.schedule(golf.Settings(), step, step / 5000) == pytest.approx((lr_scale, momentum, 0.9965, looped))


@pytest.mark.parametrize("cfg", [golf.Settings(iterations=490), golf.Settings()], ids=["by steps", "by the clock"])
def test_a_tenth_of_a_run_has_a_tenth_of_the_ramp_and_of_the_horizon(cfg):
    moments = [golf.schedule(cfg, step, step / 490) for step in (75, 150, 489)]
    assert [moment.momentum for moment in moments] == pytest.approx([0.945, 0.97, 0.97])
    assert [moment.ema_decay for moment in moments] == pytest.approx([0.965] * 3)


def test_the_average_of_a_very_short_run_is_its_last_weights():
    assert golf.schedule(golf.Settings(iterations=5), 4, 0.8).ema_decay == 0


def test_the_baselines_warmdown_counts_steps():
    cfg = golf.Settings(warmdown_iters=1200, min_lr=0)
    scales = [golf.schedule(cfg, step, step / 20000).lr_scale for step in (0, 18800, 19400, 19999)]
    assert scales == pytest.approx([1, 1, 0.5, 1 / 1200])
    assert golf.schedule(replace(cfg, warmdown_iters=0), 19999, 0.99995).lr_scale == 1


def new_trainer(**changes):
    run = small_run(**changes)
    trainer = golf.Trainer(run, golf.Rows([STREAM], run.cfg.train_batch_tokens // run.cfg.batch_rows))
    scramble(trainer.model)
    return trainer


def muon_direction(u):
    u = u / u.norm(dim=1, keepdim=True).clamp(min=1e-7)
    tall = u.shape[0] > u.shape[1]
    x = (u.T if tall else u) / (u.norm() + 1e-7)
    for a, b, c in POLAR_EXPRESS:
        s = x @ x.T
        x = a * x + (b * s + c * s @ s) @ x
    return math.sqrt(max(1, u.shape[0] / u.shape[1])) * (x.T if tall else x)


@pytest.mark.parametrize("clip", [0.3, 0.0])
def test_three_steps_equal_plain_muon_and_adamw(clip):
    trainer = new_trainer(**NARROW, batch_rows=2, train_batch_tokens=160, grad_clip_norm=clip)
    cfg, w, start = trainer.run.cfg, in_float64(trainer.model), trainer.state()
    matrices = ["q", "k", "v", "o", "up", "down"]
    groups = [{"params": [w["embedding"]], "weight_decay": 0.085}]
    groups += [{"params": [w[name] for name in w if name not in (*matrices, "embedding")], "weight_decay": 0.02}]
    adam = torch.optim.AdamW(groups, betas=(0.9, 0.99), eps=1e-8)
    velocities, average = dict.fromkeys(matrices, 0), {name: start[f"average.{name}"].double() for name in w}
    for step, (scale, mu, looped) in enumerate([(0.2, 0.92, False), (0.15, 0.95, True), (0.1, 0.97, True)]):
        reported, _ = trainer.step(step, golf.Moment(scale, mu, 0.75, looped))
        rows = [STREAM[81 * row :][:81] for row in (2 * step, 2 * step + 1)]
        loss = torch.cat([reference_losses(cfg, w, row, 16, looped) for row in rows]).mean()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(w.values(), clip or math.inf)
        assert norm > 0.3 and reported.read() == pytest.approx([loss.item(), norm.item()], rel=1e-3)
        adam.param_groups[0]["lr"], adam.param_groups[1]["lr"] = 0.03 * scale, 0.02 * scale
        adam.step()
        for name in matrices:
            velocities[name] = mu * velocities[name] + w[name].grad
            update = torch.stack([muon_direction(u) for u in w[name].grad + mu * velocities[name]])
            w[name].data = (1 - 0.026 * scale * 0.095) * w[name].data - 0.026 * scale * update
        for name, x in w.items():
            average[name], x.grad = 0.75 * average[name] + 0.25 * x.detach(), None
    state = trainer.state()
    for name, x in w.items():
        first = start[f"weights.{name}"]
        assert distance(state[f"weights.{name}"] - first, x.detach() - first) < 2e-3, name
        torch.testing.assert_close(state[f"average.{name}"].double(), average[name], rtol=0, atol=1e-4)
    for name in matrices:
        assert distance(state[f"momentum.{name}"], velocities[name]) < 2e-3, name


def test_without_a_gradient_each_group_decays_at_its_own_rate():
    trainer = new_trainer()
    before = trainer.state()
    trainer.update(MOMENT._replace(lr_scale=0.5))
    rates = dict.fromkeys(golf.MATRICES, 0.026 * 0.095) | {"embedding": 0.03 * 0.085}
    for name, x in trainer.weights.items():
        expected = before[f"weights.{name}"] * (1 - 0.5 * rates.get(name, 0.02 * 0.02))
        torch.testing.assert_close(x.detach(), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("name, value", [("up", math.nan), ("embedding", math.inf), ("q_gain", -math.inf)])
def test_a_non_finite_step_changes_nothing_and_leaves_nothing_behind(name, value):
    trainer, spared = new_trainer(), new_trainer()
    for each in (trainer, spared):
        each.step(0, MOMENT)
    trainer.weights[name].grad.view(-1)[3] = value
    reported, _ = trainer.step(1, MOMENT)
    assert not math.isfinite(reported.read()[1])
    assert_identical(trainer.state(), spared.state())
    for each in (trainer, spared):
        each.step(2, MOMENT)
    assert_identical(trainer.state(), spared.state())


def test_a_micro_batch_without_targets_adds_nothing():
    trainer, spared = new_trainer(), new_trainer()
    batch = packed(documents(12, 9), 16)
    trainer.accumulate(batch._replace(targets=torch.full_like(batch.targets, -1)), final=False)
    (loss, norm), expected = (each.step(0, MOMENT)[0].read() for each in (trainer, spared))
    assert math.isfinite(loss + norm) and [loss, norm] == expected
    assert_identical(trainer.state(), spared.state())


@pytest.mark.parametrize("cap", [0.0, 1000.0])
def test_the_warm_up_leaves_no_trace(cap):
    trainer, spared = new_trainer(warmup_steps=2, max_wallclock_seconds=cap), new_trainer()
    golf.warm_up(trainer)
    for each in (trainer, spared):
        each.step(0, MOMENT)
    assert_identical(trainer.state(), spared.state())


def test_rows_follow_the_shards_drop_their_remainders_and_wrap_round():
    rows = golf.Rows([np.arange(10), np.arange(20, 23), np.arange(30, 34)], 3)
    assert len(rows) == 3
    assert [rows[i].tolist() for i in range(4)] == [[0, 1, 2, 3], [4, 5, 6, 7], [30, 31, 32, 33], [0, 1, 2, 3]]


def test_micro_batches_keep_every_segment_in_order_and_within_the_limit():
    pieces = golf.cut(STREAM, 1, 16)
    groups = golf.micro_batches(pieces, 40)
    assert [id(piece) for group in groups for piece in group] == list(map(id, pieces))
    sizes = [sum(len(piece.inputs) for piece in group) for group in groups]
    assert max(sizes) <= 40 and min(sizes[:-1]) > 40 - 16
