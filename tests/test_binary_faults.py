"""Bad data, broken back ends and non-finite steps, in whole launches."""

import math
from functools import partial

import pytest
import torch
from binary_runs import assert_same_run
from runs import BAD_SHARDS, assert_identical, break_flash_attention, documents, write_shard, write_tokenizer

import train_gpt_binary as binary


@pytest.mark.parametrize("name", ["fineweb_train_000001.bin", "fineweb_val_000000.bin"])
@pytest.mark.parametrize("fault, ranks", list(zip(BAD_SHARDS, [2, None, None, 2, None], strict=True)))
def test_a_bad_shard_is_refused_by_name_before_training(binary_job, name, fault, ranks):
    BAD_SHARDS[fault](binary_job.data / name)
    assert str(binary_job.data / name) in binary_job.launch(ranks=ranks).refusal()
    assert not (binary_job.home / "logs").exists()


@pytest.mark.parametrize("side", ["train", "val"])
def test_missing_shards_are_refused(binary_job, side):
    for path in binary_job.data.glob(f"fineweb_{side}_*"):
        path.unlink()
    assert f"{binary_job.data} has no fineweb_{side}_*.bin" in binary_job.launch(ranks=2).refusal()


def test_a_sidecar_of_byte_counts_is_not_taken_for_text(binary_finished):
    write_shard(binary_finished.data / "fineweb_val_bytes_000000.bin", documents(50))
    assert binary_finished.evaluate(data_path=binary_finished.data)["val_bpb"] == binary_finished.result()["val_bpb"]


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"train_batch_tokens": 1024}, "fineweb_train_*.bin has too few tokens"),
        ({"batch_tokens_start": 1024}, "fineweb_train_*.bin has too few tokens"),
        ({"data_path": "nowhere"}, "no data at nowhere"),
        ({"tokenizer_path": "absent.model"}, "absent.model"),
        ({"vocab_size": 1024}, "VOCAB_SIZE=1024"),
        ({"fp_storage": "fp8"}, "FP_STORAGE='fp8' is not allowed: give one of 0, FP8, FP4"),
        ({"mode": "eval"}, "no model at logs/test/final_model.binary.ptz"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_mistake_gets_one_message_on_two_ranks(binary_job, changes, words):
    assert words in binary_job.launch(ranks=2, **changes).refusal()
    assert not (binary_job.home / "logs").exists()


def test_a_tokenizer_without_a_lone_space_is_refused(binary_job):
    path = write_tokenizer(binary_job.home / "words.model", model_type="word", vocab_size=12)
    assert "lone space piece" in binary_job.launch(tokenizer_path=path).refusal()


def test_a_back_end_that_cannot_launch_gives_way_to_the_next(binary_job, binary_unbroken):
    job = binary_job.train(before=partial(break_flash_attention, binary.__name__, ["flash3"]))
    assert job.lines("attention:") == ["attention:sdpa (not flash3: RuntimeError: no kernel image is available)"]
    assert_same_run(job, binary_unbroken)


def test_a_forced_back_end_that_cannot_launch_is_refused(binary_job):
    broken = partial(break_flash_attention, binary.__name__, [])
    message = binary_job.launch(ranks=2, before=broken, attention="flash3").refusal()
    assert "ATTENTION" in message and "no kernel image" in message


def poison(steps, name):
    """In these steps, the last rank has NaN in the gradient of one tensor, or else in its loss."""
    queue_step = binary.Training.queue_step

    def poisoned(training):
        world, trainer = training.run.world, training.trainer
        if training.step + 1 in steps and world.rank == world.size - 1:
            (trainer.model.w[name].grad if name else trainer.flat).view(-1)[-1] = math.nan
        queue_step(training)

    binary.Training.queue_step = poisoned


@pytest.mark.parametrize(
    "name, options",
    [("", {}), ("bias", {"ranks": 2, "muon_wd": 0.5}), ("up", {"ranks": 3}), ("o", {"matrix_optimizer": "adamw"})],
    ids=str,
)
def test_a_non_finite_step_is_skipped_on_all_ranks(binary_job, name, options):
    job = binary_job.train(before=partial(poison, {3, 7, 8}, name), **options)
    assert [line.split()[2] for line in job.lines("was skipped")] == ["3", "7", "8"]
    assert_identical(job.state(8) | {"counts": 0}, job.state(6) | {"counts": 0})  # but the text has moved on
    assert job.state(8)["steps.adam.embedding"] == 5 and job.result()["val_loss"] < job.metrics("train_loss")[0][1]


def test_only_ten_non_finite_steps_in_a_row_end_the_run(binary_job):
    steps = {*range(2, 11), *range(12, 30)}
    outcome = binary_job.launch(ranks=2, before=partial(poison, steps, "qkv"), iterations=30, ema=True)
    assert "10 steps in a row" in outcome.refusal() and binary_job.metrics("grad_norm")[-1] == (21, None)
    assert all(torch.isfinite(x).all() for x in binary_job.state(20).values())


def test_a_run_that_diverges_near_its_end_gets_one_message_and_no_result(binary_job):
    assert "learning rate" in binary_job.launch(scalar_lr=1e5).refusal()
    assert not (binary_job.folder / "result.json").exists() and not binary_job.artifact.exists()
