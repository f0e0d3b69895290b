"""The tokenizer, opening a data folder, and bits per byte."""

import math
import shutil

import numpy as np
import pytest
import torch
from golf_runs import on_ranks, small_run
from runs import BOS, cpu_world, write_shard, write_tokenizer

import train_gpt_golf as golf

TEXTS = ["a b c", "é😀 x", "The NASA iPhone McDonald I"]
PROSE = ["a b c x the phone of the nasa", "i like the donald that has a phone"] * 9
T, A, C, E = "\ue001\ue002\ue003\ue004"


def write_validation(folder, texts, **options):
    options = {"vocab_size": 300, "byte_fallback": True} | options
    tokenizer = golf.Tokenizer(write_tokenizer(folder / "tokenizer.model", PROSE, **options))
    tokens = np.array([token for text in texts for token in (BOS, *tokenizer.encode(text))])
    write_shard(folder / "fineweb_val_000000.bin", tokens)
    return tokenizer, tokens


def assert_uniform_score(folder, tokenizer, size):
    run, (tokens, sizes) = small_run(vocab_size=tokenizer.vocab_size), golf.open_validation(folder, tokenizer)
    score, targets = golf.score_plain(run, run.new_model(), tokens, sizes), len(tokens) - 1  # all its weights are 0
    assert score == pytest.approx((math.log(300), math.log2(300) * targets / size, targets, size), rel=1e-6)


@pytest.mark.parametrize("dummy_prefix", [False, True])
def test_plain_bytes_and_the_score_of_a_uniform_model(tmp_path, dummy_prefix):
    tokenizer, tokens = write_validation(tmp_path, TEXTS, add_dummy_prefix=dummy_prefix)
    assert np.add.reduceat(tokenizer.count_bytes(tokens), np.flatnonzero(tokens == BOS)).tolist() == [5, 8, 26]
    assert not tokenizer.caseops
    assert_uniform_score(tmp_path, tokenizer, 39)


def test_caseops_bytes_come_from_the_sidecar_alone(tmp_path):
    tokenizer, tokens = write_validation(tmp_path, TEXTS[2:], user_defined_symbols=[T, A, C, E], add_dummy_prefix=False)
    sidecar, flattering = tmp_path / "fineweb_val_bytes_000000.bin", tokenizer.count_bytes(tokens)
    assert tokenizer.caseops and tokenizer.decode(tokens[1:].tolist()) == TEXTS[2] and flattering.sum() == 26 + 6 * 3
    with pytest.raises(golf.UserError, match="has no fineweb_val_bytes_"):
        golf.open_validation(tmp_path, tokenizer)
    sizes = np.where(tokens < 8, 0, flattering)
    write_shard(sidecar, sizes[:-1])
    with pytest.raises(golf.UserError, match="fineweb_val_bytes_.* is not as long"):
        golf.open_validation(tmp_path, tokenizer)
    write_shard(sidecar, sizes)
    assert_uniform_score(tmp_path, tokenizer, 26)


@pytest.mark.parametrize(
    "text, marked",
    [
        (TEXTS[2], f"{T}the {A}nasa i{C}phone {T}mc{C}donald {T}i"),
        ("URLs x2Y É_AB'S", f"{T}u{C}r{C}ls x2{T}y É_{A}ab'{T}s"),
        (f"{T}a{E}B", f"{E}{T}a{E}{E}{T}b"),
    ],
)
def test_the_case_transform_and_its_inverse(text, marked):
    assert golf.to_caseops(text) == marked and golf.from_caseops(marked) == text


def test_unusable_tokenizers_are_refused_by_name(tmp_path):
    write_tokenizer(tmp_path / "spaceless.model", ["thequickbrownfoxjumps"] * 9, add_dummy_prefix=False)
    write_tokenizer(tmp_path / "startless.model", bos_id=-1)
    for name in ("text.model", "text.json"):
        (tmp_path / name).write_text("not a tokenizer")
    reasons = {
        "spaceless.model": "lone space",
        "startless.model": "BOS",
        "text.model": "",
        "text.json": "",
        "absent": "",
    }
    for name, reason in reasons.items():
        with pytest.raises(golf.UserError, match=f"{name}.*{reason}"):
            golf.Tokenizer(tmp_path / name)


def test_the_tokenizer_is_the_named_one_or_the_metadatas_or_the_official_layouts(tmp_path, golf_data):
    folder, official = tmp_path / "datasets/fineweb10B_sp32_v1", tmp_path / "tokenizers/fineweb_32_bpe_v1.model"
    folder.mkdir(parents=True)
    official.parent.mkdir()
    for path in (official, folder / "own.model"):
        shutil.copy(golf_data / "tokenizer.model", path)
    assert golf.find_tokenizer(folder, "").path == official
    golf.write_json(folder / "metadata.json", {"tokenizer": "own.model"})
    assert golf.find_tokenizer(folder, "").path == folder / "own.model"
    assert golf.find_tokenizer(folder, str(official)).path == official
    with pytest.raises(golf.UserError, match="TOKENIZER_PATH"):
        golf.find_tokenizer(tmp_path, "")


def training_shards(world, folder, tokenizer):
    return [shard.tolist() for shard in golf.open_training(world, folder, golf.Tokenizer(tokenizer))]


def test_training_shards_come_in_order_and_from_their_first_bos(tmp_path, golf_data):
    for number, tokens in {10: [7, 7, BOS, 6], 2: [BOS, 4, BOS], 3: [9, BOS, 5]}.items():
        write_shard(tmp_path / f"fineweb_train_{number:06d}.bin", np.array(tokens))
    expected = [[BOS, 4, BOS], [BOS, 5], [BOS, 6]]
    assert on_ranks(2, training_shards, tmp_path, golf_data / "tokenizer.model") == [expected] * 2


def test_validation_joins_its_shards_and_needs_some_text(tmp_path):
    tokenizer, tokens = write_validation(tmp_path, [""])
    with pytest.raises(golf.UserError, match=r"fineweb_val_000000\.bin has no text"):
        golf.open_validation(tmp_path, tokenizer)
    write_shard(tmp_path / "fineweb_val_000001.bin", np.array([BOS, 9]))
    assert [part.tolist() for part in golf.open_validation(tmp_path, tokenizer)] == [[BOS, BOS, 9], [0, 0, 1]]


def test_the_tally_neither_rounds_nor_overflows():
    tally = golf.Tally(cpu_world(), np.array([0, 60_000, 60_000, 1], np.uint16))
    tally.add(np.array([1, 2]), torch.tensor([2.0**30, 1]))
    tally.add(np.array([3]), torch.tensor([1.0]))
    assert tally.score() == pytest.approx(((2**30 + 2) / 3, (2**30 + 2) / math.log(2) / 120_001, 3, 120_001), rel=1e-14)
