"""Bad data, broken back ends and non-finite steps, in whole launches."""

import math
from functools import partial

import pytest
import torch
from runs import BAD_SHARDS, assert_identical, break_flash_attention, write_tokenizer

import train_gpt_golf as golf


@pytest.mark.parametrize("name", ["fineweb_train_000001.bin", "fineweb_val_000000.bin"])
@pytest.mark.parametrize("fault, ranks", list(zip(BAD_SHARDS, [None, 1, 2, 2, 3], strict=True)))
def test_a_bad_shard_is_refused_by_name_before_training(job, name, fault, ranks):
    BAD_SHARDS[fault](job.data / name)
    assert str(job.data / name) in job.launch(ranks=ranks).refusal()
    assert not (job.home / "logs").exists()


@pytest.mark.parametrize("side", ["train", "val"])
def test_missing_shards_are_refused(job, side):
    for path in job.data.glob(f"fineweb_{side}_*"):
        path.unlink()
    assert f"{job.data} has no fineweb_{side}_*.bin" in job.launch(ranks=2).refusal()


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"train_batch_tokens": 1024}, "fineweb_train_*.bin has too few tokens"),
        ({"data_path": "nowhere"}, "no data at nowhere"),
        ({"tokenizer_path": "absent.model"}, "absent.model"),
        ({"vocab_size": 1024}, "VOCAB_SIZE=1024"),
        ({"caseops_enabled": 1}, "CASEOPS_ENABLED"),
        ({"iterations": "many"}, "ITERATIONS='many'"),
        ({"mode": "eval"}, "no model at logs/test/final_model.ptz"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_mistake_gets_one_message_on_two_ranks(job, changes, words):
    assert words in job.launch(ranks=2, **changes).refusal()
    assert not (job.home / "logs").exists()


def test_a_logs_folder_that_cannot_be_made_gets_one_message(job):
    (job.home / "logs").write_text("a file")
    assert "logs" in job.launch(ranks=2).refusal()


def test_an_artifact_is_not_scored_with_another_tokenizer(finished):
    other = write_tokenizer(finished.home / "other.model", ["the quick brown fox jumps"] * 9)
    assert f"was not trained with {other}" in finished.reopen("eval", tokenizer_path=other).refusal()


def test_a_back_end_that_cannot_launch_gives_way_to_the_next(job, unbroken):
    job.train(before=partial(break_flash_attention, golf.__name__, ["flash3"]))
    lines = [line for line in job.log() if line.startswith("attention:")]
    assert lines == ["attention:sdpa (not flash3: RuntimeError: no kernel image is available)"]
    assert_identical(job.state(), unbroken.state())


def test_a_forced_back_end_that_cannot_launch_is_refused(job):
    message = job.launch(
        ranks=2, before=partial(break_flash_attention, golf.__name__, []), attention="flash3"
    ).refusal()
    assert "ATTENTION" in message and "no kernel image" in message


def poison(steps):
    """The last rank's loss, and so its gradient, is NaN in these steps."""
    queue_step, loss = golf.Training.queue_step, golf.Model.loss

    def poisoned(training):
        world = training.run.world
        if training.step + 1 in steps and world.rank == world.size - 1:
            golf.Model.loss = lambda *inputs, fp8: (math.nan * loss(*inputs, fp8)[0], None)
        queue_step(training)
        golf.Model.loss = loss

    golf.Training.queue_step = poisoned


@pytest.mark.parametrize("ranks", [None, 2, 3])
def test_a_non_finite_step_is_skipped_on_all_ranks(job, ranks):
    job.train(ranks=ranks, before=partial(poison, {7, 8}), ttt_enabled=False)
    assert [step for step, loss in job.metrics("train_loss") if loss is None] == [7, 8]
    assert sum("was skipped" in line for line in job.log()) == 2
    assert_identical(job.state(8), job.state(6))
    assert math.isfinite(job.result()["val_bpb"])


def test_only_ten_non_finite_steps_in_a_row_end_the_run(job):
    steps = {*range(2, 11), *range(12, 30)}
    assert "10 steps in a row" in job.launch(ranks=2, before=partial(poison, steps), iterations=30).refusal()
    assert job.metrics("train_loss")[-1] == (21, None)
    assert all(torch.isfinite(x).all() for x in job.state(20).values())


@pytest.mark.parametrize("changes", [{"matrix_lr": 1e12}, {"scalar_lr": 1e5}], ids=str)
def test_a_run_that_diverges_near_its_end_gets_one_message_and_no_result(job, changes):
    assert "learning rate" in job.launch(**changes).refusal()
    assert not job.artifact.exists() and not (job.folder / "result.json").exists()


def test_adaptation_that_diverges_leaves_the_run_open(job):
    assert "learning rate" in job.launch(ttt_lora_lr=1e30).refusal()
    assert job.train().result()["val_loss"] < 10


def widen_the_smear_gain():
    initialise = golf.Model.__init__

    def edited(model, *arguments):
        initialise(model, *arguments)
        model.smear_gain.data = model.smear_gain.data.repeat(2)

    golf.Model.__init__ = edited


def test_a_script_edited_since_the_checkpoint_names_the_tensor(finished):
    (finished.folder / "result.json").unlink()
    assert "weights.smear_gain" in finished.launch(before=widen_the_smear_gain).refusal()
