"""MODE=eval and MODE=sample, on a finished run."""

import numpy as np
import pytest
import torch
from golf_runs import packed, scrambled_model, small_run
from runs import BOS

import train_gpt_golf as golf


def test_eval_repeats_the_score_and_changes_none_of_the_runs_files(finished):
    files = {path: path.read_bytes() for path in (finished.folder.with_suffix(".txt"), *finished.folder.iterdir())}
    result, expected = finished.evaluate(), finished.result()
    for name in ("val_loss", "val_bpb", "val_tokens", "val_bytes", "quantized_val_bpb"):
        assert result[name] == expected[name]
    assert all(path.read_bytes() == data for path, data in files.items())


def test_eval_takes_new_settings_and_needs_neither_training_data_nor_checkpoints(finished):
    for path in (*finished.data.glob("fineweb_train_*"), *finished.folder.glob("checkpoint_*")):
        path.unlink()
    result = finished.evaluate(data_path=finished.data, ttt_enabled=False)
    assert result["val_bpb"] == finished.result()["quantized_val_bpb"]


def sample(job, **options):
    return job.reopen("sample", sample_tokens=30, **options).succeeded().stdout.splitlines()[-1]


def test_a_sample_continues_the_prompt_and_follows_the_seed(finished):
    first, same, other = (sample(finished, prompt="bad egg", seed=seed) for seed in (1, 1, 2))
    assert first.startswith("bad egg") and len(first) > len("bad egg")
    assert first == same != other


def test_two_ranks_print_one_sample_and_need_no_shards(finished):
    for path in finished.data.glob("*.bin"):
        path.unlink()
    printed = finished.reopen("sample", ranks=2, prompt="dead cab", data_path=finished.data).succeeded().stdout
    assert printed.count("dead cab") == 1


@pytest.mark.parametrize("prompt", [[], [5, 9], list(range(4, 30))], ids=["none", "short", "beyond the window"])
def test_temperature_zero_takes_the_likeliest_tokens(prompt):
    run = small_run(temperature=0.0, sample_tokens=20)
    run.tokenizer.encode, run.tokenizer.decode = lambda _: prompt, list
    model = scrambled_model(run)
    ids = [BOS, *golf.sample(run, model)]
    assert ids[1 : len(prompt) + 1] == prompt and len(ids) == len(prompt) + 21
    for end in range(len(prompt) + 1, len(ids)):
        hidden = model(packed(np.array(ids[max(0, end - 16) : end + 1]), 16))
        assert model.logits(hidden)[-1].argmax() == ids[end]


def test_a_sample_ends_with_its_document():
    run = small_run()
    run.tokenizer.encode, run.tokenizer.decode = lambda _: [5], list
    model, coming = scrambled_model(run), iter([7, 8, BOS, 9])
    model.logits = lambda _: 1000 * torch.eye(32)[next(coming)]
    assert golf.sample(run, model) == [5, 7, 8]
