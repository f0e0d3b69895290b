"""MODE=eval and MODE=sample on a finished medium run."""

import json

import numpy as np
import pytest
from medium_runs import BOS, VOCAB_SIZE, scrambled_model
from runs import contents, flip_byte

import train_gpt_medium as medium


@pytest.mark.parametrize("ranks", [None, 2, 3, pytest.param(5, marks=pytest.mark.slow)])
def test_eval_needs_only_the_runs_name_and_changes_none_of_its_files(medium_finished, ranks):
    before, result = contents(medium_finished.home / "logs"), medium_finished.evaluate(ranks=ranks)
    assert result["val_loss"] == pytest.approx(medium_finished.result()["val_loss"], abs=1e-6)
    assert result["val_tokens"] == 300 and before.items() < contents(medium_finished.home / "logs").items()


def test_eval_takes_the_shape_from_the_model_and_the_limit_from_the_user(medium_finished):
    assert medium_finished.evaluate(model_dim=32, window_block=9)["val_loss"] == medium_finished.result()["val_loss"]
    assert medium_finished.evaluate(val_tokens=77)["val_tokens"] == 77


@pytest.mark.parametrize("mode", ["eval", "sample"])
def test_another_tokenizer_or_a_damaged_model_is_refused(medium_finished, mode):
    spec, other = json.loads((medium_finished.data / "tokenizer.json").read_text()), medium_finished.home / "other.json"
    spec["model"]["vocab"] |= {"a": ord("b"), "b": ord("a")}
    other.write_text(json.dumps(spec))
    assert "another tokenizer" in medium_finished.reopen(mode, tokenizer_path=other).refusal()
    flip_byte(medium_finished.folder / "model.safetensors", -2000)
    assert "model.safetensors is cut short or damaged" in medium_finished.reopen(mode, ranks=2).refusal()


def test_a_cold_sample_takes_the_likeliest_tokens_and_never_padding(bpe_data):
    run, model, tables = scrambled_model(prompt="The sea", temperature=0, sample_tokens=3)
    model.head.data[VOCAB_SIZE:] *= 100
    tokenizer = medium.Tokenizer(bpe_data / "tokenizer.json")
    ids = [BOS, *tokenizer.encode("The sea")]
    for _ in range(3):
        rows = [np.array([*ids, target]) for target in range(VOCAB_SIZE)]
        losses = medium.token_losses(run, model, tables, medium.final_sight(run.cfg), rows, None)
        ids.append(int(losses.view(VOCAB_SIZE, -1)[:, -1].argmin()))
    assert medium.sample(run, model, tables, tokenizer) == tokenizer.decode(ids[1:])


def test_a_sample_continues_a_long_prompt_and_follows_the_seed(medium_finished):
    prompt = "é sea 1" * 40

    def sampled(**options):
        outcome = medium_finished.reopen("sample", prompt=prompt, sample_tokens=12, **options).succeeded()
        _, continuation = outcome.stdout.split(prompt)
        return continuation

    assert sampled(seed=1) == sampled(seed=1, ranks=2) != sampled(seed=2)
