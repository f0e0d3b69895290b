"""Bad data, broken back ends and non-finite steps on the medium track."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from medium_runs import BOS, documents, of_kind, on_ranks, scrambled_trainer, take_step
from runs import BAD_SHARDS, assert_identical, break_flash_attention, write_shard

import train_gpt_medium as medium

FAULTS = BAD_SHARDS | {"id beyond the vocabulary": partial(write_shard, tokens=np.append(documents(400), 500))}


@pytest.mark.parametrize("name", ["fineweb_train_000002.bin", "fineweb_val_000000.bin"])
@pytest.mark.parametrize(("fault", "ranks"), list(zip(FAULTS, [None, 1, 2, 2, 3], strict=True)))
def test_a_bad_shard_is_refused_by_name_before_training(medium_job, name, fault, ranks):
    FAULTS[fault](medium_job.data / name)
    assert str(medium_job.data / name) in medium_job.launch(ranks=ranks).refusal()
    assert not (medium_job.home / "logs").exists()


@pytest.mark.parametrize("side", ["train", "val"])
def test_missing_shards_are_refused(medium_job, side):
    for path in medium_job.data.glob(f"fineweb_{side}_*"):
        path.unlink()
    assert f"has no fineweb_{side}_*.bin" in medium_job.launch(ranks=2).refusal()


def test_validation_without_a_target_is_refused(medium_job):
    write_shard(medium_job.data / "fineweb_val_000000.bin", np.array([BOS]))
    assert "fineweb_val_000000.bin has no text" in medium_job.launch().refusal()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"train_batch_tokens": 1024}, "no fineweb_train_*.bin has enough tokens"),
        ({"data_path": "nowhere"}, "no data at nowhere"),
        ({"tokenizer_path": "absent.json"}, "absent.json"),
        ({"vocab_size": 1024}, "VOCAB_SIZE=1024"),
        ({"iterations": "many"}, "ITERATIONS='many'"),
        ({"mode": "eval"}, "no model at logs/test/model.safetensors"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_mistake_gets_one_message_on_two_ranks(medium_job, changes, words):
    assert words in medium_job.launch(ranks=2, **changes).refusal()
    assert not (medium_job.home / "logs").exists()


def test_a_back_end_that_cannot_launch_gives_way_to_the_next(medium_job, medium_unbroken):
    medium_job.train(before=partial(break_flash_attention, medium.__name__, ["flash3"]))
    lines = [line for line in medium_job.log() if line.startswith("attention:")]
    assert lines == ["attention:sdpa (not flash3: RuntimeError: no kernel image is available)"]
    assert_identical(medium_job.state(), medium_unbroken.state())


def test_a_forced_back_end_that_cannot_launch_is_refused(medium_job):
    broken = partial(break_flash_attention, medium.__name__, [])
    message = medium_job.launch(ranks=2, before=broken, attention="flash3").refusal()
    assert "ATTENTION" in message and "no kernel image" in message


@pytest.mark.parametrize("ignored", [{"window": -1}, {"window": 6}, {"scale": None}], ids=str)
def test_a_back_end_with_the_wrong_window_or_scale_fails_its_trial(ignored):
    run = scrambled_trainer().run

    def careless(*inputs, **options):
        return medium.attend_sdpa(*inputs, **options | ignored)

    assert medium.attention_error(careless, 16, run.world) > 0.05


def poison(steps, where="loss"):
    """In these steps, counted from 0, the last rank's loss is NaN, or only one of its gradients is not finite."""
    accumulate = medium.Trainer.accumulate

    def poisoned(trainer, step, moment, rows, tables, slots):
        world, model = trainer.run.world, trainer.model
        hit = step in steps and world.rank == world.size - 1
        places = {"table": tables["bigram"], "gate": model.skip_gate, "head": model.head, "matrix": model.mlp[0]}
        if where == "loss":
            hook = model.register_forward_hook(lambda *given: given[2] * (math.nan if hit else 1))
        else:
            hook = places[where].register_hook(lambda grad: grad + (math.inf if hit else 0))
        with hook:
            return accumulate(trainer, step, moment, rows, tables, slots)

    medium.Trainer.accumulate = poisoned


def steps_around_a_fault(world, bad_step):
    """For each kind of fault, the state after each of six steps, and which reports were finite."""
    results, accumulate = [], medium.Trainer.accumulate
    for where in ("loss", "table", "gate", "head", "matrix"):
        poison({bad_step}, where)
        trainer, finite, states = scrambled_trainer(world), [], []
        for step in range(6):
            finite.append(math.isfinite(sum(take_step(trainer, step, tokens=32, untied=True))))
            states.append(trainer.state())
        results.append((finite, states))
        medium.Trainer.accumulate = accumulate
    return results


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("bad_step", [2, 3], ids=["even", "odd"])
def test_a_non_finite_step_changes_nothing_and_the_next_ones_learn(ranks, bad_step):
    results = on_ranks(ranks, steps_around_a_fault, bad_step)
    assert all(finite == [step != bad_step for step in range(6)] for result in results for finite, _ in result)
    for _, states in results[0]:
        for kind in ("weights", "momentum", "variance", "mean", "square"):
            assert_identical(of_kind(states[bad_step], kind), of_kind(states[bad_step - 1], kind))
        assert all(x.isfinite().all() for x in states[5].values())
        assert not any(
            torch.equal(x, states[3][f"weights.{name}"]) for name, x in of_kind(states[5], "weights").items()
        )
        assert_identical(states[5], results[0][0][1][5])  # nothing of a skipped step is left, whichever part was bad


def test_skipped_steps_are_logged_and_reach_no_checkpoint(medium_job):
    medium_job.train(ranks=2, before=partial(poison, {10, 11}))
    assert [step for step, loss in medium_job.metrics("train_loss") if loss is None] == [11, 12]
    assert sum("was skipped" in line for line in medium_job.log()) == 2
    assert_identical(of_kind(medium_job.state(12), "weights"), of_kind(medium_job.state(10), "weights"))


def test_ten_non_finite_steps_in_a_row_end_the_run(medium_job):
    assert "10 steps in a row" in medium_job.launch(ranks=2, before=partial(poison, range(1, 12))).refusal()
    assert all(x.isfinite().all() for x in medium_job.state(10).values())


def test_a_run_that_diverges_gets_one_message_and_no_result(medium_job):
    assert "learning rate" in medium_job.launch(muon_lr=1e18, iterations=4).refusal()
    assert not {"result.json", "model.safetensors"} & {path.name for path in medium_job.folder.iterdir()}
