"""The rules of a legal evaluation: causal, normalised, each target once; and the temperature."""

import math
from functools import partial
from unittest import mock

import binary_reference
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from binary_runs import STREAM, new_trainer, on_ranks, scrambled_model
from golf_runs import recording
from runs import VOCAB_SIZE, documents

import train_gpt_binary as binary
import train_gpt_golf as golf

BOTH_WAYS = pytest.mark.parametrize("sliding", [False, True], ids=["plain", "sliding"])


def scored(run, model, tokens, sliding, temperature=1.0):
    """The score, and each (place, loss) in it."""
    with recording() as entries, mock.patch.object(binary, "Tally", golf.Tally):  # the same shared block
        return binary.score_windows(run, model, tokens, np.arange(len(tokens)) % 5, sliding, temperature), entries


@pytest.mark.parametrize("sliding, stride, temperature", [(False, 16, 1.0), (True, 6, 1.0), (True, 1, 0.9)])
def test_a_loss_is_the_plain_cross_entropy_in_the_first_window_that_holds_its_target(sliding, stride, temperature):
    (run, model), tokens = scrambled_model(sliding_eval_stride=stride, sliding_batch_size=3, mtp_heads=1), STREAM[:38]
    weights, ids, expected = binary_reference.in_float64(model), torch.tensor(tokens.tolist()), {}
    for end in (*range(16, 37, stride), 37):
        logits = binary_reference.logits(
            run.cfg, weights, binary_reference.hidden(run.cfg, weights, ids[end - 16 : end])
        )
        losses = F.cross_entropy(logits / temperature, ids[end - 15 : end + 1], reduction="none")
        expected = dict(enumerate(losses.tolist(), end - 15)) | expected
    assert dict(scored(run, model, tokens, sliding, temperature)[1]) == pytest.approx(expected, abs=1e-5)


def score_both_ways(world, targets):
    run, model = scrambled_model(
        world, train_seq_len=128, sliding_eval_stride=48, sliding_batch_size=4, val_batch_size=1
    )
    return [scored(run, model, documents(targets + 1), sliding) for sliding in (False, True)]


@pytest.mark.parametrize("ranks, targets", [(1, 1000), (2, 1000), (3, 1000), (3, 100)])
def test_each_target_is_scored_once_on_any_ranks(ranks, targets):
    for by_rank in zip(*on_ranks(ranks, score_both_ways, targets), strict=True):
        places, losses = zip(*(entry for _, entries in by_rank for entry in entries), strict=True)
        assert sorted(places) == list(range(1, targets + 1))
        expected = sum(losses) / targets, sum(losses) / math.log(2) / (2 * targets), targets, 2 * targets
        assert all(score == pytest.approx(expected, rel=1e-12) for score, _ in by_rank)


@pytest.mark.parametrize("stride", [1, 5, 16])
def test_each_target_is_scored_once_at_any_length(stride):
    run, model = scrambled_model(sliding_eval_stride=stride, num_layers=1)
    for targets in (1, 15, 16, 17, 21, 22, 32, 33):
        entries = scored(run, model, STREAM[: targets + 1], sliding=True)[1]
        assert [place for place, _ in entries] == list(range(1, targets + 1))


def test_sliding_takes_windows_in_batches_and_runs_the_head_only_on_new_targets():
    run, model = scrambled_model(sliding_batch_size=4)
    with mock.patch.object(model, "head", wraps=model.head) as head:
        scored(run, model, STREAM[:62], sliding=True)
    assert [len(call.args[0]) for call in head.call_args_list] == [16 + 3 * 6, 4 * 6, 3]


def with_token(tokens, place, token):
    return np.concatenate([tokens[:place], [token], tokens[place + 1 :]])


@BOTH_WAYS
@pytest.mark.parametrize("place", [7, 17, 30])
def test_a_token_changes_no_loss_before_it(sliding, place):
    run, model = scrambled_model(refiner=True, bigram_hash=True)
    texts = STREAM[:42], with_token(STREAM[:42], place, (STREAM[place] + 1) % VOCAB_SIZE)
    before, after = (dict(scored(run, model, tokens, sliding)[1]) for tokens in texts)
    assert [each for each in sorted(before) if before[each] != after[each]][:2] == [place, place + 1]


@pytest.mark.parametrize("changes", [{"refiner": True, "bigram_hash": True}, {"logit_head_type": "tversky"}], ids=str)
def test_the_probabilities_of_the_last_target_sum_to_one(changes):
    (run, model), texts = scrambled_model(**changes), [with_token(STREAM[:26], 25, i) for i in range(VOCAB_SIZE)]
    losses = [dict(scored(run, model, tokens, True, 0.9)[1])[25] for tokens in texts]
    assert sum(math.exp(-loss) for loss in losses) == pytest.approx(1, abs=1e-5)
    assert max(losses) - min(losses) > 1


@BOTH_WAYS
def test_a_uniform_model_scores_its_bits_over_the_bytes(sliding):
    trainer = new_trainer(tie_embeddings=0)  # whose head starts at zero
    score, _ = scored(trainer.run, trainer.model, STREAM[:51], sliding)
    assert score == pytest.approx((math.log(32), 5 * 50 / 100, 50, 100), rel=1e-6)


def temperature_for(world, sharpness, epochs=0, **changes):
    """The logits are `sharpness` times the logarithms of the ids' shares in the part of the text that is read."""
    trainer, tokens = new_trainer(world, tie_embeddings=0, logit_softcap=1e4, **changes), STREAM[100:357] % 7 % 4
    tokens[:100] = 0
    shares = torch.bincount(torch.tensor(tokens[1:].tolist()), minlength=VOCAB_SIZE) / 256
    trainer.model.w["bias"].data = sharpness * shares.log().clamp(min=-50)
    text = binary.Text([np.full(40, 9), tokens, np.full(400, 9)])
    return binary.best_temperature(trainer.run, trainer.model, text, 40 + epochs * text.size)


@pytest.mark.parametrize("sharpness", [0.9, 0.95, 1.0, 1.05, 1.1])
def test_the_chosen_temperature_undoes_a_known_sharpness(sharpness):
    assert temperature_for(None, sharpness) == sharpness


@pytest.mark.parametrize("length", [16, 128], ids=["many sequences", "fewer than ranks"])
def test_all_ranks_choose_the_temperature_of_the_whole_text(length):
    assert on_ranks(3, partial(temperature_for, train_seq_len=length), 1.05) == [1.05] * 3


def test_the_temperature_is_one_if_switched_off_or_of_no_effect():
    assert temperature_for(None, 1.1, temp_scaling=False) == temperature_for(None, 0.0) == 1


def test_text_that_was_trained_on_chooses_no_temperature():
    assert temperature_for(None, 1.1, epochs=1) == 1
