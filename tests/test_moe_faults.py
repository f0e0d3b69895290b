"""Broken back ends and non-finite steps."""

import math
from functools import partial

import pytest
from moe_runs import assert_same_run, on_ranks, scrambled_trainer, take_step
from runs import assert_identical, break_flash_attention, cpu_world

import train_moe as moe


def test_a_back_end_that_cannot_launch_gives_way_to_the_next(moe_job, moe_unbroken):
    job = moe_job.train(before=partial(break_flash_attention, moe.__name__, ["flash3"]))
    assert job.lines("attention:") == ["attention:sdpa (not flash3: RuntimeError: no kernel image is available)"]
    assert_same_run(job, moe_unbroken)


def poison(steps, name):
    """In these steps, the last rank has NaN in the gradient of one tensor, or else in its loss."""
    queue_step = moe.Training.queue_step

    def poisoned(training):
        world, trainer = training.run.world, training.trainer
        if training.step + 1 in steps and world.rank == world.size - 1:
            (trainer.model.w[name].grad if name else trainer.flat).view(-1)[-2] = math.nan
        queue_step(training)

    moe.Training.queue_step = poisoned


def learned(state):
    return {name: x for name, x in state.items() if name not in ("recent", "routed", "boost")}


@pytest.mark.parametrize("name, ranks", [("", None), ("routers", None), ("macro_up0", 2)])
def test_a_non_finite_step_is_skipped_on_all_ranks(moe_job, name, ranks):
    job = moe_job.train(before=partial(poison, {3, 7, 8}, name), ranks=ranks)
    assert [line.split()[2] for line in job.lines("was skipped")] == ["3", "7", "8"]
    assert_identical(learned(job.state(8)), learned(job.state(6)))
    losses = [loss for _, loss in job.metrics("train_loss") if loss is not None]
    assert job.state()["steps.embedding"] == 5 and job.result()["val_loss"] < losses[0]
    assert job.result()["train_loss"] == pytest.approx(sum(losses) / len(losses))


def test_only_ten_non_finite_steps_in_a_row_end_the_run(moe_job):
    outcome = moe_job.launch(before=partial(poison, {*range(2, 11), *range(12, 30)}, "q"), iterations=30)
    assert "10 steps in a row" in outcome.refusal() and moe_job.metrics("grad_norm")[-1] == (21, None)
    assert all(x.isfinite().all() for x in learned(moe_job.state(20)).values())


def diagnosis(world, name):
    """The message when one weight of the last rank is NaN."""
    trainer = scrambled_trainer(world, debug_nan=True)
    take_step(trainer)
    if world.rank == world.size - 1:
        moe.reference_views(trainer.model)[name][..., 0] = math.nan
    with pytest.raises(moe.UserError) as error:
        take_step(trainer, 1)
    return str(error.value)


@pytest.mark.parametrize(
    "name, module",
    [
        ("embed.weight", "embed"),
        ("layers.0.attn.k.weight", "layers.0.attn"),
        ("layers.0.ffn.midi_tier.W_down", "the experts of layers.0.ffn"),
        ("layers.1.attn.q_norm.scale", "layers.1.attn"),
        ("layers.1.ffn.macro_router.weight", "the routers of layers.1.ffn"),
        ("norm.scale", "lm_head"),
    ],
)
def test_debug_nan_names_the_first_module(name, module):
    assert f"in step 2, the output of {module} was the first" in diagnosis(cpu_world(), name)


def test_debug_nan_names_it_on_all_ranks_when_only_one_is_affected():
    first, second = on_ranks(2, diagnosis, "layers.1.attn.o.weight")
    assert first == second and "the output of layers.1.attn was" in first


def test_debug_nan_names_a_fault_of_the_backward_pass_and_keeps_the_weights():
    def attend(*arguments):
        (y := moe.attend_sdpa(*arguments)).register_hook(lambda grad: grad * math.inf)
        return y

    trainer = scrambled_trainer(debug_nan=True)
    trainer.model.ops, before = moe.Ops(attend=attend), trainer.state()
    with pytest.raises(moe.UserError, match="the gradient of the experts of layers.0.ffn was the first"):
        take_step(trainer)
    assert_identical(learned(trainer.state()), learned(before))


def test_debug_nan_changes_nothing_until_it_stops_the_run(moe_job, moe_unbroken):
    message = moe_job.launch(before=partial(poison, {7}, "v"), debug_nan=True).refusal()
    assert "in step 7, a weight's gradient was the first" in message
    assert_identical(moe_job.state(6), moe_unbroken.state(6))
