"""MODE=eval and MODE=sample, on a finished run."""

import binary_reference
import pytest
import torch
from binary_runs import Job, parsed, scrambled_model
from runs import BOS, contents

import train_gpt_binary as binary


def test_eval_repeats_the_score_without_training_data_and_changes_none_of_the_runs_files(binary_finished):
    job = binary_finished
    for path in (*job.data.glob("fineweb_train_*"), *job.folder.glob("checkpoint_*")):
        path.unlink()
    files, result = contents(job.home), job.evaluate(data_path=job.data)
    for name in ("val_loss", "val_bpb", "val_tokens", "val_bytes", "roundtrip_val_bpb", "temperature"):
        assert result[name] == job.result()[name]
    assert files.items() < contents(job.home).items()


def test_eval_takes_another_stride(binary_finished):
    slid, whole = (binary_finished.evaluate(sliding_eval_stride=stride, temp_scaling=False) for stride in (1, 16))
    assert slid["val_bpb"] != whole["val_bpb"] == whole["roundtrip_val_bpb"] == slid["roundtrip_val_bpb"]


def test_the_evaluations_depth_changes_only_the_scores_and_is_the_same_on_all_ranks(binary_job, binary_unbroken):
    deep, trained = binary_job.train(eval_depth_recurrence=2).result(), binary_unbroken.result()
    assert binary_job.metrics("val_bpb") == binary_unbroken.metrics("val_bpb")
    assert abs(deep["roundtrip_val_bpb"] - trained["roundtrip_val_bpb"]) > 1e-3
    shared = binary_job.evaluate(ranks=3, sliding_batch_size=2)
    assert shared["val_bpb"] == pytest.approx(deep["val_bpb"], abs=1e-6)
    assert binary_job.evaluate(eval_depth_recurrence=1)["roundtrip_val_bpb"] == trained["roundtrip_val_bpb"]


def test_another_tracks_run_is_refused(finished):
    outcome = Job(finished.home, finished.data).reopen("eval")
    assert "a run of the golf track" in outcome.refusal()


def sample(job, **options):
    return job.reopen("sample", sample_tokens=30, **options).succeeded().stdout.splitlines()[-1]


def test_a_sample_continues_the_prompt_and_follows_the_seed(binary_finished):
    first, same, other = (sample(binary_finished, prompt="bad egg", seed=seed) for seed in (1, 1, 2))
    assert first.startswith("bad egg") and len(first) > len("bad egg")
    assert first == same != other


def test_two_ranks_print_one_sample_and_need_no_shards(binary_finished):
    for path in binary_finished.data.glob("*.bin"):
        path.unlink()
    outcome = binary_finished.reopen("sample", ranks=2, prompt="dead cab", data_path=binary_finished.data)
    assert outcome.succeeded().stdout.count("dead cab") == 1


@pytest.mark.parametrize(
    "prompt, option",
    [([], ""), ([5, 9], "LOGIT_HEAD_TYPE=tversky REFINER=1"), (list(range(4, 30)), "BIGRAM_HASH=1 TIE_EMBEDDINGS=0")],
    ids=["none", "short", "beyond the window"],
)
def test_temperature_zero_takes_the_likeliest_tokens(prompt, option):
    run, model = scrambled_model(temperature=0.0, sample_tokens=8, **parsed(option))
    run.tokenizer.encode, run.tokenizer.decode = lambda _: prompt, list
    model.w["bias"].data[BOS] = -20  # which would end the sample
    ids, weights = [BOS, *binary.sample(run, model)], binary_reference.in_float64(model)
    assert ids[1 : len(prompt) + 1] == prompt and len(ids) == len(prompt) + 9
    for end in range(len(prompt) + 1, len(ids)):
        hidden = binary_reference.hidden(run.cfg, weights, torch.tensor(ids[:end][-16:]))
        assert binary_reference.logits(run.cfg, weights, hidden)[-1].argmax() == ids[end]
