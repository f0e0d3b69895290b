"""MASK_IMPOSSIBLE rules out many pairs of tokens, and none that the tokenizer emits."""

import json
import random
from itertools import product

import numpy as np
import pytest
import torch
from byte_bpe import END, PIECES, random_text, write_bpe
from medium_runs import BOS, row_losses, scrambled_model
from runs import write_shard, write_tokenizer

import train_gpt_medium as medium


def mask_of(tokenizer):
    size = tokenizer.vocab_size + -tokenizer.vocab_size % 128
    return medium.impossible_pairs(*medium.read_merges(tokenizer), size, torch.device("cpu"))


@pytest.fixture(scope="module")
def tokenizer(bpe_data):
    return medium.Tokenizer(bpe_data / "tokenizer.json")


@pytest.mark.parametrize("size", [300, 384, 500])
def test_no_pair_in_any_encoded_text_is_masked(tmp_path, size):
    tokenizer, rng = medium.Tokenizer(write_bpe(tmp_path / "bpe.json", size)), random.Random(size)
    texts = [random_text(rng, rng.randint(0, 30)) for _ in range(3000)] + [END, f"a{END}!"]
    texts += ["".join(rng.choices("  ''stredvmlah1.\né", k=12)) for _ in range(10000)]
    texts += map("".join, product(PIECES, repeat=2))
    mask = mask_of(tokenizer).numpy()
    for text in texts:
        ids = [size - 1, *tokenizer.encode(text), size - 1]
        assert not mask[ids[:-1], ids[1:]].any(), text


def test_between_plain_words_the_mask_is_exactly_the_pairs_that_encode_otherwise(tokenizer):
    texts = [tokenizer.decode([i]) for i in range(BOS)]
    lefts = [i for i, text in enumerate(texts) if text[:1] == " " and text.isascii() and text[1:].isalpha()]
    rights = [i for i, text in enumerate(texts) if text.isascii() and text.isalpha()]
    mask, pairs = mask_of(tokenizer), list(product(lefts, rights))
    masked = {pair for pair in pairs if mask[pair]}
    assert masked == {(a, b) for a, b in pairs if tokenizer.encode(texts[a] + texts[b]) != [a, b]}
    assert len(masked) > 100
    assert mask[:, 500:].all() and not mask[:, BOS].any()


def test_merges_may_be_written_as_lists(tmp_path, tokenizer):
    spec = json.loads(tokenizer.path.read_text())
    spec["model"]["merges"] = [merge.split(" ") for merge in spec["model"]["merges"]]
    (tmp_path / "lists.json").write_text(json.dumps(spec))
    assert torch.equal(mask_of(medium.Tokenizer(tmp_path / "lists.json")), mask_of(tokenizer))


@pytest.mark.parametrize(
    ("part", "change"),
    [("pre_tokenizer", {"use_regex": False}), ("model", {"ignore_merges": True}), (None, None)],
    ids=["no splitting", "whole words", "SentencePiece"],
)
def test_other_kinds_of_tokenizer_are_refused(tmp_path, tokenizer, part, change):
    spec, path = json.loads(tokenizer.path.read_text()), tmp_path / "other.json"
    if part:
        path.write_text(json.dumps(spec | {part: spec[part] | change}))
    other = medium.Tokenizer(path if part else write_tokenizer(tmp_path / "other.model"))
    with pytest.raises(medium.UserError, match="MASK_IMPOSSIBLE.*other"):
        medium.mask_maker(medium.Settings(mask_impossible=True), None, other)


def test_every_tokens_loss_falls(tokenizer):
    scorer, row = scrambled_model(), np.array([BOS, *tokenizer.encode(random_text(random.Random(5), 200))])
    plain = row_losses(*scorer, row)
    assert (row_losses(*scorer, row, mask=mask_of(tokenizer)) < plain).all()
    torch.testing.assert_close(row_losses(*scorer, row, mask=torch.zeros(512, 512, dtype=torch.bool)), plain)


def test_only_the_final_score_is_masked(medium_job, medium_unbroken):
    masked = medium_job.train(mask_impossible=True, val_loss_every=12).result()["val_loss"]
    assert medium_job.metrics("val_loss")[0][1] == pytest.approx(np.log(512), abs=0.01)
    assert masked < medium_job.evaluate(mask_impossible=0)["val_loss"] == medium_unbroken.result()["val_loss"]
    assert medium_job.evaluate(ranks=2)["val_loss"] == pytest.approx(masked, abs=1e-6)


def test_validation_data_with_an_impossible_pair_gets_one_message_and_can_be_scored_without(medium_job, tokenizer):
    write_shard(medium_job.data / "fineweb_val_000000.bin", np.array([BOS, *medium.read_merges(tokenizer)[1][0, :2]]))
    assert "MASK_IMPOSSIBLE=0" in medium_job.launch(mask_impossible=True).refusal()
    assert medium_job.train().resumed_at() == 12 and medium_job.result()["val_tokens"] == 2
