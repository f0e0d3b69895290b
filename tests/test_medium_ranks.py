"""Neither the number of ranks nor the micro-batch changes a medium run, beyond rounding."""

import pytest
import torch
from medium_runs import RANKS, command, distance, on_ranks, scrambled_trainer, take_step
from runs import assert_identical, execute

import train_gpt_medium as medium


def four_steps(world, changes):
    """Two tied and two untied, of 5 rows. Returns how far the state moved, the model, and the reports."""
    trainer = scrambled_trainer(world, batch_rows=5, **changes)
    start = trainer.state()
    reports = [take_step(trainer, step, tokens=160, untied=True, lr_scale=0.1) for step in range(4)]
    moves = {name: x.double() - start[name] for name, x in trainer.state().items()}
    return moves, trainer.model.state_dict(), torch.tensor(reports)


def assert_same_update(actual, expected):
    torch.testing.assert_close(actual[2], expected[2], rtol=1e-5, atol=0)
    assert actual[0].keys() == expected[0].keys()
    for name, move in expected[0].items():
        assert torch.equal(actual[0][name], move) or distance(actual[0][name], move) < 2e-3, name


@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize("changes", [{}, {"sampled_softmax": True, "micro_batch_tokens": 32}], ids=["whole", "sampled"])
def test_the_update_is_the_same_on_any_number_of_ranks(ranks, changes):
    first, *others = on_ranks(ranks, four_steps, changes)
    assert_same_update(first, four_steps(None, changes))
    for other in others:
        assert_identical(other[1:], first[1:])


@pytest.mark.parametrize(("tokens", "passes", "runs_of_each"), [(80, 3, 1), (32, 5, 1), (31, 5, 2)])
def test_a_smaller_micro_batch_and_recomputation_make_the_same_update(monkeypatch, tokens, passes, runs_of_each):
    expected, calls, last_block = four_steps(None, {}), [], medium.Model.last_block
    monkeypatch.setattr(medium.Model, "last_block", lambda *inputs: calls.append(1) or last_block(*inputs))
    assert_same_update(four_steps(None, {"micro_batch_tokens": tokens}), expected)
    assert len(calls) == 4 * passes * runs_of_each


@pytest.mark.parametrize("tokens", [32, 8])
def test_ranks_with_different_numbers_of_passes_make_the_same_update(tokens):
    assert_same_update(on_ranks(3, four_steps, {"micro_batch_tokens": tokens})[0], four_steps(None, {}))


def order_of_events(world, tokens):
    """In two steps: each layer's number as the backward pass reaches it, and each stack's name as it is sent."""
    trainer, events = scrambled_trainer(world, num_layers=16, micro_batch_tokens=tokens), []
    stacks = {f"{name}{i}": x for name, muon in trainer.muons.items() for i, x in enumerate(muon.stacks)}
    names = {x.grads.data_ptr(): name for name, x in (stacks | {"head": trainer.head}).items()}
    send, layers = medium.reduce_scatter, trainer.model.layers

    def sending(output, source, async_op):
        events.append(names[output.data_ptr()] if async_op else "a wait")
        return send(output, source, async_op=async_op)

    def watched(*arguments):
        for number, layer in enumerate(layers(*arguments)):
            down = layer.down.view_as(layer.down)
            down.register_hook(lambda _, number=number: events.append(number))
            yield layer._replace(down=down)

    medium.reduce_scatter, trainer.model.layers = sending, watched
    for step in range(2):
        take_step(trainer, step, tokens=64)
    return events


@pytest.mark.parametrize(("tokens", "passes"), [(32, 1), (16, 2), (8, 2)])
def test_a_groups_gradient_is_sent_before_the_backward_pass_of_earlier_layers(tokens, passes):
    earlier = [*range(15, -1, -1)] * (passes - 1)
    last = [
        x
        for group in (3, 2, 1, 0)
        for x in (*range(4 * group + 3, 4 * group - 1, -1), f"mlp{group}", f"attention{group}")
    ]
    assert on_ranks(2, order_of_events, tokens) == [[*earlier, *last, *earlier, "head", *last]] * 2


def steps_with_a_replay_on(world, rank):
    """A stand-in for a recording, which needs a GPU: its backward pass runs no hooks either."""
    trainer = scrambled_trainer(world, num_layers=8)
    if world.rank == rank:
        hooks = [stack.weights._post_accumulate_grad_hooks for stack in trainer.stacks]
        assert all(hook.popitem() for hook in hooks)
        trainer.hidden = lambda *inputs: (trainer.model(*inputs), True)
    for step in range(2):
        take_step(trainer, step, tokens=64)
    return trainer.model.state_dict()


def test_a_rank_that_replays_its_pass_keeps_in_step_with_one_that_launches_it():
    assert_identical(on_ranks(2, steps_with_a_replay_on, 1), on_ranks(2, steps_with_a_replay_on, None))


@pytest.mark.parametrize("ranks", RANKS)
def test_a_whole_run_is_the_same_on_any_number_of_ranks(medium_job, medium_unbroken, ranks):
    medium_job.train(ranks=ranks)
    for name in ("train_loss", "val_loss"):
        assert dict(medium_job.metrics(name)) == pytest.approx(dict(medium_unbroken.metrics(name)), abs=1e-4)
    assert sum(line.startswith("final_exact") for line in medium_job.log()) == 1


def test_more_ranks_than_rows_are_refused(medium_job):
    assert "BATCH_ROWS" in medium_job.launch(ranks=3, batch_rows=2).refusal()
    assert not medium_job.folder.exists()


@pytest.mark.slow
def test_torchrun_launches_it(medium_job, medium_unbroken):
    outcome = execute(command(ranks=2), medium_job.home, medium_job.variables()).succeeded()
    assert "ranks:2" in outcome.stdout and outcome.stdout.count("final_exact") == 1
    assert medium_job.result()["val_loss"] == pytest.approx(medium_unbroken.result()["val_loss"], abs=1e-4)
