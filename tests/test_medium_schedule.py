"""The medium track's schedules: their published values, and their shape in short runs."""

import math
from itertools import groupby

import numpy as np
import pytest

import train_gpt_medium as medium

RECORD, DEFAULT = medium.Settings(iterations=4740, extension_steps=40), medium.Settings()
STAGES = [  # first and last step, tokens, short and long window, softmax scale
    (0, 391, 131072, 1, 3, 0.1),
    (392, 783, 262144, 3, 7, 0.116946),
    (784, 1174, 393216, 5, 11, 0.127518),
    (1175, 1566, 524288, 6, 13, 0.131778),
    (1567, 1958, 524288, 7, 15, 0.131778),
    (1959, 2349, 524288, 8, 17, 0.131778),
    (2350, 2741, 524288, 9, 19, 0.131778),
    (2742, 3133, 524288, 10, 21, 0.131778),
    (3134, 4739, 524288, 11, 23, 0.131778),
]


def moments(cfg):
    return [medium.schedule(cfg, step) for step in range(cfg.iterations)]


@pytest.fixture(scope="module")
def record():
    return moments(RECORD)


@pytest.mark.parametrize(("first", "last", "tokens", "short", "long", "scale"), STAGES)
def test_the_stages(record, first, last, tokens, short, long, scale):
    seen = {(x.tokens, x.sight.short, x.sight.long, round(x.sight.scale, 6)) for x in record[first : last + 1]}
    assert seen == {(tokens, 128 * short, 128 * long, scale)}


def test_the_numbers_of_tokens(record):
    assert sum(x.tokens for x in record) == 2_176_974_848
    assert round(sum(x.tokens for x in moments(DEFAULT)), -6) == 1_905_000_000


def test_the_learning_rate(record):
    decay = [0.1 + 1.9 * (4700 - step) / 3290 for step in range(1411, 4701)]
    expected = [1] * 392 + [1.52] * 392 + [1.73] * 392 + [2] * 235 + decay + [0.1] * 39
    assert [x.lr_scale for x in record] == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("cfg", [RECORD, DEFAULT], ids=["record", "default"])
def test_the_momentum(cfg):
    rise, fall = [0.85 + 0.1 * step / 300 for step in range(300)], [0.95 - 0.1 * step / 50 for step in range(50)]
    assert [x.momentum for x in moments(cfg)] == pytest.approx(rise + [0.95] * (cfg.iterations - 350) + fall, abs=1e-12)


def test_the_prediction_weights(record):
    y = 12 * np.arange(4740) / 4700
    expected = [(0.5, 0.25 * (1 - x)) for x in y[:392]] + [(0.5 * (2 - x), 0) for x in y[392:784]] + [(0, 0)] * 3956
    np.testing.assert_allclose([x.later for x in record], expected, atol=1e-12)


@pytest.mark.parametrize(("cfg", "step"), [(RECORD, 785), (DEFAULT, 689)])
def test_the_untying_follows_the_published_update_of_adam(cfg, step):
    assert [medium.schedule(cfg, odd).untied for odd in (1, step - 2, step, step + 2)] == [False, False, True, True]


def test_the_default_is_4125_steps_and_25_more():
    rates = [medium.schedule(DEFAULT, step).lr_scale for step in (4124, 4125, 4149)]
    assert DEFAULT.iterations == 4150 and rates == pytest.approx([0.1 + 1.9 / (0.7 * 4125), 0.1, 0.1])


def test_yarn_stretches_the_rotation_at_the_first_three_window_changes(record):
    expected, old = [1024 ** (-j / 31) for j in range(32)], 3
    for first, last, _, _, new, _ in STAGES:
        if new in (7, 11, 13):
            kept = [min(1, max(0, (128 * old * f / (2 * math.pi) - 1) / 31)) for f in expected]
            expected, old = [f * (old / new + g * (1 - old / new)) for f, g in zip(expected, kept, strict=True)], new
        for step in (first, last):
            np.testing.assert_allclose(record[step].sight.frequencies, expected, rtol=1e-6)
    final = medium.final_sight(RECORD)
    assert final[:3] == (128 * 11, 128 * 27, record[-1].sight.scale)
    np.testing.assert_array_equal(final.frequencies, record[-1].sight.frequencies)


@pytest.mark.parametrize("iterations", [1, 2, 3, 12, 13, 160, 450])
def test_a_short_run_stays_within_the_published_ranges(iterations):
    run = moments(medium.Settings(iterations=iterations))
    assert (run[0].tokens, run[0].lr_scale, run[0].later) == (131072, 1, (0.5, 0.25))
    assert all(0.1 <= x.lr_scale <= 2 and 0.849 < x.momentum <= 0.95 for x in run)
    if iterations >= 12:
        assert [long for long, _ in groupby(x.sight.long // 128 for x in run)] == [stage[4] for stage in STAGES]
        assert run[iterations // 8].momentum == 0.95 and run[iterations // 4].untied
        assert run[-1].lr_scale < 0.35 and run[-1].later == (0, 0)


def test_the_clock_can_hurry_the_schedule_but_not_hold_it_back():
    assert medium.schedule(DEFAULT, 10, 0.5).lr_scale == medium.schedule(DEFAULT, 2075).lr_scale
    assert medium.schedule(DEFAULT, 3000, 0.5).lr_scale == medium.schedule(DEFAULT, 3000).lr_scale


def test_sampling_and_averaging_are_off_unless_set(record):
    assert {(x.class_share, x.averaging) for x in record} == {(1, False)}
    run = moments(medium.Settings(iterations=100, sampled_softmax=True, tail_averaging=True))
    assert [round(50304 * x.class_share) for x in run] == [10240] * 57 + [14336] * 23 + [24576] * 12 + [50304] * 8
    assert [x.averaging for x in run] == [False] * 75 + [True] * 25
