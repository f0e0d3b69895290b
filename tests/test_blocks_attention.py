"""Attention within segments, and the choice of a back end."""

import math

import pytest
import torch
from golf_runs import on_ranks
from runs import Lines, cpu_world

import train_gpt_golf as golf


def test_sdpa_is_causal_within_each_segment():
    q, k, v = torch.randn(3, 12, 2, 8, generator=torch.Generator().manual_seed(0))
    actual = golf.attend_sdpa(q, k, v, golf.Segments([4, 1, 7], torch.tensor([0, 4, 5, 12])))
    for t, start in enumerate([0] * 4 + [4] + [5] * 7):
        weights = ((k[start : t + 1] * q[t]).sum(2, keepdim=True) / math.sqrt(8)).softmax(0)
        torch.testing.assert_close(actual[t], (weights * v[start : t + 1]).sum(0))


def choose(world, names):
    def error_of(name):
        if name == "broken" and world.rank == world.size - 1:
            raise RuntimeError("no kernel image\nand a long story")
        return {"wrong": 0.3, "nan": math.nan}.get(name, 0.004)

    return golf.choose_attention(world, log := Lines(), names, error_of), log


def test_the_first_back_end_that_works_is_chosen():
    assert choose(cpu_world(), ["fast", "slow"]) == ("fast", ["attention:fast"])


def test_a_failure_on_any_rank_moves_all_to_the_next_with_one_line():
    reasons = "(not broken: RuntimeError: no kernel image) (not wrong: it is 0.3 away from the twin)"
    assert on_ranks(2, choose, ["broken", "wrong", "slow"]) == [("slow", [f"attention:slow {reasons}"])] * 2


def test_without_a_working_back_end_the_run_is_refused():
    with pytest.raises(golf.UserError, match=r"ATTENTION.*not nan.*not broken"):
        choose(cpu_world(), ["nan", "broken"])
