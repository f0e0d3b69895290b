"""Arrays of rows, token shards, and the order in which rows are read."""

import os
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from moe_runs import new_trainer, random_rows, small_settings, take_step, write_arrays
from runs import BAD_SHARDS, cpu_world, flip_byte

import train_moe as moe

TRAIN, VAL = random_rows(30, 16), random_rows(5, 16, seed=1)


def opened(folder, **changes):
    """The training rows, and the validation rows with their length."""
    data = moe.find_data(cfg := small_settings(data_path=str(folder), **changes))
    return moe.open_rows(cfg, cpu_world(), data), moe.open_validation(cfg, data)


@pytest.mark.parametrize("dtype, width", [("u1", 16), ("u2", 40), (">u2", 9), ("i4", 17), ("i8", 2), ("u8", 16)])
def test_an_arrays_rows_are_cut_and_the_last_token_has_no_target(tmp_path, dtype, width):
    array, length = random_rows(12, width).astype(dtype), min(width, 16)
    rows, (validation, val_length) = opened(write_arrays(tmp_path, np.asfortranarray(array), array))
    batch = moe.pack(rows.read(range(12), 32), rows.length, torch.device("cpu"))
    assert batch.inputs.view(12, -1).tolist() == array[:, :length].tolist() and val_length == length
    assert batch.targets.view(12, -1).tolist() == [[*row, -1] for row in array[:, 1:length].tolist()]
    assert np.array_equal(validation, array[np.random.default_rng(42).permutation(12), :length])


def test_a_run_on_short_rows_counts_their_tokens_and_samples_with_a_named_tokenizer(moe_job):
    tokenizer, moe_job.data = moe_job.data / "tokenizer.model", moe_job.home / "arrays"
    write_arrays(moe_job.data, TRAIN[:, :9], random_rows(2, 30), {"vocab_size": 32})
    assert moe_job.train().result()["val_tokens"] == 2 * 15 and moe_job.lines(f"tokens:{8 * 11 * 9} ")
    assert "TOKENIZER_PATH" in moe_job.reopen("sample").refusal()
    assert "a cab" in moe_job.reopen("sample", tokenizer_path=tokenizer, prompt="a cab").succeeded().stdout


@pytest.mark.parametrize(
    "metadata, given, size", [(None, 0, 50304), ({}, 0, 32000), ({"vocab_size": 70}, 0, 70), ({"vocab_size": 70}, 9, 9)]
)
def test_the_vocabulary_of_arrays(tmp_path, metadata, given, size):
    cfg = small_settings(data_path=str(write_arrays(tmp_path, TRAIN, VAL, metadata)), vocab_size=given)
    assert moe.find_data(cfg).vocabulary.vocab_size == size


@pytest.mark.parametrize("metadata", [{"vocab_size": "many"}, {"vocab_size": 0}, {"vocab_size": None}, []], ids=str)
def test_bad_metadata_is_refused_by_name(tmp_path, metadata):
    with pytest.raises(moe.UserError, match="metadata.json"):
        opened(write_arrays(tmp_path, TRAIN, VAL, metadata), vocab_size=0)


BAD_ARRAYS = {
    "missing": os.remove,
    "empty": partial(os.truncate, length=0),
    "cut short": partial(os.truncate, length=300),
    "wrong header": partial(flip_byte, position=0),
    "floats": partial(np.save, arr=TRAIN * 1.0),
    "objects": partial(np.save, arr=TRAIN.astype(object)),
    "flat": partial(np.save, arr=TRAIN.ravel()),
    "no rows": partial(np.save, arr=TRAIN[:0]),
    "no targets": partial(np.save, arr=TRAIN[:, :1]),
    "negative id": partial(np.save, arr=TRAIN - 1),
    "id beyond the vocabulary": partial(np.save, arr=TRAIN + 33),
}


@pytest.mark.parametrize("name", ["train_tokens.npy", "val_tokens.npy"])
@pytest.mark.parametrize("fault", BAD_ARRAYS)
def test_a_bad_array_is_refused_by_name(tmp_path, name, fault):
    BAD_ARRAYS[fault](write_arrays(tmp_path, TRAIN, VAL) / name)
    with pytest.raises(moe.UserError, match=name):
        opened(tmp_path)


def test_an_id_that_is_found_late_stops_all_ranks_and_the_mended_run_resumes(moe_job):
    array, fifth_step = random_rows(6000, 16), np.random.default_rng(42).permutation(6000)[44:55]
    array[row := fifth_step.max(), 3] = 64
    moe_job.data = write_arrays(moe_job.home / "arrays", array, VAL, {"vocab_size": 32})
    assert "train_tokens.npy holds id 64" in moe_job.launch(ranks=2).refusal()
    array[row, 3] = 5
    write_arrays(moe_job.data, array, VAL)
    assert moe_job.train().resumed_at() == 4


@pytest.mark.parametrize("name", ["fineweb_train_000001.bin", "fineweb_val_000000.bin"])
@pytest.mark.parametrize("fault", BAD_SHARDS)
def test_a_bad_shard_is_refused_by_name(moe_job, name, fault):
    BAD_SHARDS[fault](moe_job.data / name)
    with pytest.raises(moe.UserError, match=name):
        opened(moe_job.data)


def test_too_little_data_is_refused_on_all_ranks_before_anything_is_written(moe_job):
    assert "fineweb_train_*.bin has only 59 rows" in moe_job.launch(ranks=2, batch_rows=60).refusal()
    assert not (moe_job.home / "logs").exists()


@pytest.mark.parametrize("sizes", [(1001,), (33, 1, 2, 18)], ids=str)
def test_each_token_of_a_shard_but_the_first_is_a_target_once(sizes):
    shards = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    rows = moe.ShardRows(shards, Path(), 16)
    batch = moe.pack(rows.read(range(rows.count), 2000), 16, torch.device("cpu"))
    scored = batch.targets >= 0
    assert batch.targets[scored].tolist() == (batch.inputs[scored] + 1).tolist()
    assert batch.targets[scored].tolist() == [token for shard in shards for token in shard[1:]]


def test_the_validation_rows_depend_only_on_val_rows(golf_data):
    every, few = opened(golf_data, val_rows=0)[1][0], opened(golf_data, val_rows=3, seed=7, batch_rows=2)[1][0]
    assert len(every) == 11 and [row.tolist() for row in few] == [row.tolist() for row in every[:3]]


def test_each_epoch_has_its_own_order_and_drops_a_partial_step():
    trainer, seen = new_trainer(seed=7, batch_rows=16, n_layers=1), []
    row = trainer.rows.row
    trainer.rows.row = lambda index: seen.append(index) or row(index)
    for step in range(4):
        take_step(trainer, step)
    assert seen == [index for seed in (7, 8) for index in np.random.default_rng(seed).permutation(33)[:32]]
