"""MODE=eval and MODE=sample."""

import pytest
from moe_runs import packed, scrambled_trainer
from runs import flip_byte

import train_moe as moe


def test_eval_repeats_the_runs_score_and_takes_a_smaller_sample_than_ranks(moe_finished):
    result, one_row = moe_finished.evaluate(), moe_finished.evaluate(ranks=2, val_rows=1)
    assert all(result[name] == moe_finished.result()[name] for name in ("val_loss", "val_ppl", "val_tokens"))
    assert one_row["val_tokens"] == 16 and 0 < one_row["val_loss"] != result["val_loss"]


def test_an_unfinished_run_can_be_scored_only_with_use_best(moe_job):
    moe_job.stop(6)
    assert "USE_BEST=1" in moe_job.reopen("eval").refusal()
    assert moe_job.metrics("val_loss") == [(4, moe_job.evaluate(use_best=True)["val_loss"])]


def test_a_damaged_model_is_refused(moe_finished):
    flip_byte(moe_finished.folder / moe.MODEL_FILE, -9)
    assert "model.safetensors is cut short or damaged" in moe_finished.reopen("eval").refusal()


def test_a_sample_continues_the_prompt_and_follows_the_seed(moe_finished):
    given = {"prompt": "a cab", "sample_tokens": 30}
    texts = [
        moe_finished.reopen("sample", **given, seed=seed).succeeded().stdout.splitlines()[-1] for seed in (1, 1, 2)
    ]
    assert texts[0] == texts[1] != texts[2] and all(text.startswith("a cab") for text in texts)


@pytest.mark.parametrize("prompt", ["", "bad egg " * 20])
def test_a_cold_sample_takes_the_likeliest_real_token_after_the_last_row(golf_data, prompt):
    trainer = scrambled_trainer(prompt=prompt, temperature=0, sample_tokens=6)
    model, tokenizer = trainer.model, moe.Tokenizer(golf_data / "tokenizer.model")
    ids = [tokenizer.bos_id, *tokenizer.encode(prompt)]
    for _ in range(6):
        hidden = model(packed([ids[-16:]]))[0][len(ids[-16:]) - 1]
        if (likeliest := int((model.head()[:32] @ hidden).argmax())) == tokenizer.bos_id:
            break
        ids.append(likeliest)
    assert prompt.strip() != moe.sample(trainer.run, model, tokenizer) == tokenizer.decode(ids[1:])
