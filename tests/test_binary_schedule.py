"""The schedule, the warm-up, and the text that each step reads."""

import numpy as np
import pytest
from binary_runs import MOMENT, STREAM, SWITCHING, new_trainer, scrambled_trainer, take_step
from runs import assert_identical

import train_gpt_binary as binary


@pytest.mark.parametrize(
    "step, lr_scale, momentum",
    [(0, 1, 0.85), (250, 1, 0.9), (500, 1, 0.95), (40000, 1, 0.95), (45000, 0.5, 0.95), (49999, 1e-4, 0.95)],
)
def test_a_full_run_has_the_published_schedule(step, lr_scale, momentum):
    expected = 524288, 1024, lr_scale, momentum, False, False
    assert binary.schedule(binary.Settings(), step, step / 50000) == pytest.approx(expected)


def test_the_ternary_run_has_the_whole_ramp_and_warms_down_by_the_clock():
    cfg = binary.Settings(**binary.TERNARY)
    assert binary.schedule(cfg, 250, 250 / 6530).momentum == pytest.approx(0.9)
    assert binary.schedule(cfg, 5877, 0.9).lr_scale == pytest.approx(0.5)


@pytest.mark.parametrize("iterations", [480, 50000], ids=["by steps", "by the clock"])
def test_a_tenth_of_a_run_has_a_tenth_of_the_ramp(iterations):
    moments = [binary.schedule(binary.Settings(iterations=iterations), step, step / 480) for step in (25, 50, 479)]
    assert [moment.momentum for moment in moments] == pytest.approx([0.9, 0.95, 0.95])


def test_the_ramp_and_the_warmdown_can_be_off():
    cfg = binary.Settings(warmdown_fraction=0, muon_momentum_warmup_steps=0, muon_momentum=0.8)
    assert {binary.schedule(cfg, step, step / 50000)[2:4] for step in (0, 49999)} == {(1, 0.8)}


@pytest.mark.parametrize("iterations", [8, 1000], ids=["by steps", "by the clock"])
def test_each_switch_comes_at_its_own_share_of_the_run(iterations):
    cfg = binary.Settings(**SWITCHING, iterations=iterations, train_seq_len=16, train_batch_tokens=256)
    tokens, lengths, _, _, untied, averaging = zip(*(binary.schedule(cfg, n, n / 8) for n in range(8)), strict=True)
    assert lengths == (8,) * 2 + (16,) * 6 and tokens == (128,) * 3 + (256,) * 5
    assert averaging == (False,) * 4 + (True,) * 4 and untied == (False,) * 5 + (True,) * 3


def watch_batches(trainer):
    """A list that gets each pass's batch, and whether the head was untied in it."""
    seen, learn = [], trainer.model.learn
    trainer.model.learn = lambda batch: seen.append((batch, trainer.model.untied)) or learn(batch)
    return seen


def test_steps_read_on_through_the_text_across_switches():
    seen, place = watch_batches(trainer := new_trainer()), 0
    for tokens, length in (128, 8), (128, 16), (256, 16):
        take_step(trainer, tokens=tokens, length=length)
        rows, (batch, _) = STREAM[place : place + tokens + 8].reshape(8, -1), seen.pop()
        assert batch.inputs.tolist() == rows[:, :-1].ravel().tolist()
        assert batch.targets.tolist() == rows[:, 1:].ravel().tolist()
        assert batch.positions.tolist() == list(range(length)) * (tokens // length)
        place += rows.size


def test_a_pass_holds_at_most_the_micro_batch():
    seen = watch_batches(trainer := new_trainer(micro_batch_tokens=100))
    take_step(trainer)
    assert [len(batch.inputs) for batch, _ in seen] == [96, 96, 64]


@pytest.mark.parametrize("place, count", [(0, 3), (2, 4), (3, 1), (7, 5), (9, 2), (22, 20)])
def test_the_text_joins_its_shards_and_starts_again(place, count):
    text = binary.Text(np.split(np.arange(9), [3, 4]))
    assert text.read(place, count).tolist() == [(place + i) % 9 for i in range(count)]


@pytest.mark.parametrize("changes", [{"warmup_steps": 0}, {"warmup_steps": 6, "max_wallclock_seconds": 1e9}], ids=str)
def test_the_warm_up_meets_every_kind_of_step_and_leaves_no_trace(changes):
    warm, cold = (scrambled_trainer(**SWITCHING | changes) for _ in range(2))
    seen = watch_batches(warm)
    binary.warm_up(warm)
    kinds = {(len(batch.inputs), batch.length, untied) for batch, untied in seen}
    moments = [binary.schedule(warm.run.cfg, step, step / 8) for step in range(8)]
    assert kinds == {(moment.tokens, moment.length, moment.untied) for moment in moments}
    assert len(seen) >= changes["warmup_steps"]
    assert warm.step(MOMENT).readback.read() == cold.step(MOMENT).readback.read()
    assert_identical(warm.state(), cold.state())


def test_a_run_logs_its_switches_and_exports_the_untied_head(binary_job):
    job = binary_job.train(**SWITCHING)
    assert job.switches() == [
        "step:2 seq_len_switch:8->16",
        "step:3 batch_switch:128->256",
        "step:4 ema_started",
        "step:5 untied lm_head (head_lr=0.008)",
    ]
    assert job.state()["counts"].tolist() == [3 * 136 + 5 * 264, 3 * 128 + 5 * 256, 4, 1]
    names = {name.split(".")[0] for name in job.stored()[0]}
    assert "head" in names and not names & {"out_proj", "correction"}
