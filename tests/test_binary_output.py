"""What a run writes: the log, the console, result.json and metrics.jsonl."""

import math
import os
import re
from dataclasses import fields

import pytest
import torch
from binary_runs import SCRIPT, new_trainer

import train_gpt_binary as binary


def matches(pattern, job):
    return [match.groups() for line in job.log() if (match := re.fullmatch(pattern, line))]


def test_the_log_is_the_source_then_the_setup_then_the_steps(binary_unbroken):
    source, _, rest = binary_unbroken.folder.with_suffix(".txt").read_text().partition("\n" + "=" * 100 + "\n")
    assert source + "\n" == SCRIPT.read_text()
    lines, count = rest.splitlines(), sum(x.numel() for x in new_trainer().model.parameters())
    assert {line.split("=")[0] for line in lines} >= {spec.name.upper() for spec in fields(binary.Settings)}
    starts = [
        "Running PyTorch",
        "VOCAB_SIZE=32",
        "log:logs/test.txt ranks:1 hardware:CPU",
        "kernels:",
        "attention:sdpa",
    ]
    starts += ["fp8:off", "val_tokens:", f"params:{count} L:3 d:32 h:4 kv:2 ws:1 ga:1 s:42", "train_shards:2 "]
    starts += ["compile_and_warmup_time:", "step:1/8 loss:", "step:8/8 val_loss:", "peak memory allocated:"]
    starts += ["temp_scaling", "total_train_time:", "artifact:", "budget:", "final_binary_roundtrip", "final_sliding"]
    starts += ["total_eval_time:", "final_exact"]
    assert [start for line in lines for start in starts if line.startswith(start)] == starts


def test_step_lines_have_the_peers_form_and_the_figures_of_the_metrics(binary_job):
    job = binary_job.train(iterations=16, train_log_every=7, val_loss_every=6, micro_batch_tokens=100)
    losses, val_loss, val_bpb = (dict(job.metrics(name)) for name in ("train_loss", "val_loss", "val_bpb"))
    assert list(losses) == list(range(1, 17)) and losses[16] < losses[1] - 0.3
    trained = matches(r"step:(\d+)/16 loss:(\S+) t:\d+ms step_avg:[\d.]+ms", job)
    assert trained == [(str(step), f"{losses[step]:.4f}") for step in (*range(1, 11), 14)]
    validated = matches(r"step:(\d+)/16 val_loss:(\S+) val_bpb:(\S+) train_time:\d+ms", job)
    assert validated == [(str(step), f"{val_loss[step]:.4f}", f"{val_bpb[step]:.4f}") for step in (6, 12, 16)]
    assert " ga:3 " in job.lines("params:")[0]


def test_the_result_holds_the_sliding_score_of_the_whole_validation_text(binary_unbroken):
    job, result = binary_unbroken, binary_unbroken.result()
    targets = len(binary.read_shard(job.data / "fineweb_val_000000.bin")) - 1
    size = binary.read_json(job.data / "metadata.json", 1)["val_bytes"]
    assert [result[name] for name in ("val_tokens", "val_bytes", "steps", "format_version")] == [targets, size, 8, 1]
    assert result["val_bpb"] == pytest.approx(result["val_loss"] / math.log(2) * targets / size, rel=1e-12)
    assert all(result[name] > 0 for name in ("train_time_ms", "tokens_per_s", "peak_memory_mib"))
    loss, bpb, temperature = f"{result['val_loss']:.4f}", f"{result['val_bpb']:.4f}", f"{result['temperature']:.2f}"
    sliding = r"final_sliding val_loss:(\S+) val_bpb:(\S+) \(stride=6, T=(\S+)\) eval_time:\d+ms"
    assert matches(sliding, job) == [(loss, bpb, temperature)]
    assert matches(r"temp_scaling optimal_T:(\S+) eval_time:\d+ms", job) == [(temperature,)]
    assert matches(r"final_binary_roundtrip val_loss:\S+ val_bpb:(\S+)", job) == [
        (f"{result['roundtrip_val_bpb']:.4f}",)
    ]
    assert matches(r"final_exact val_loss:\S+ val_bpb:(\S+) .*", job) == [(f"{result['val_bpb']:.8f}",)]
    assert f"val_tokens:{targets}" in job.log()


def test_a_subset_of_the_validation_text_is_labelled(binary_job, binary_unbroken):
    assert binary_job.train(val_max_tokens=37, iterations=1).result()["val_tokens"] == 37
    assert f"val_tokens:37 (a subset of {binary_unbroken.result()['val_tokens']})" in binary_job.log()


def test_without_sliding_and_temperature_the_plain_score_is_final(binary_job):
    result = binary_job.train(weight_type="ternary", sliding_eval=False, temp_scaling=False).result()
    assert (result["val_bpb"], result["temperature"]) == (result["roundtrip_val_bpb"], 1)
    assert [line.split()[0] for line in binary_job.lines(" val_bpb:")[1:]] == ["final_ternary_roundtrip", "final_exact"]
    assert not binary_job.lines("optimal_T") and " ternary:" in binary_job.lines("artifact:")[0]


@pytest.mark.parametrize("weight_type, ranks", [("binary", 2), ("ternary", None)])
def test_churn_is_the_share_of_low_bit_weights_that_changed_sign_since_its_last_line(binary_job, weight_type, ranks):
    options = {"weight_type": weight_type, "bitnet_group_size": 48, "iterations": 4}
    job, trainer, signs = binary_job.train(ranks=ranks, churn_log_every=2, **options), new_trainer(**options), []
    for state in (trainer.state(), job.state(2), job.state(4)):
        trainer.load(state)
        signs.append(torch.cat([trainer.model.w[name].sign().flatten() for name in ("qkv", "o", "up", "down")]))
    shares = torch.stack(signs).diff(dim=0).ne(0).double().mean(1).tolist()
    assert matches(r"step:(\d+) churn:(\S+)", job) == [("2", f"{shares[0]:.4f}"), ("4", f"{shares[1]:.4f}")]
    assert min(shares) > 0.01


def test_the_runs_folder(binary_unbroken):
    job, names = binary_unbroken, ["final_model.binary.ptz", "metrics.jsonl", "result.json", "settings.json"]
    assert sorted(os.listdir(job.folder)) == [job.checkpoint(6).name, job.checkpoint(8).name, *names]
    assert os.listdir(job.home) == ["logs"]


def test_a_pipe_gets_the_logs_lines_once_and_plain(binary_job):
    outcome = binary_job.launch(ranks=2, iterations=2).succeeded()
    lines = [line for line in outcome.stdout.split("\n")[:-1] if not line.startswith("[Gloo]")]
    assert lines[0].startswith("log:") and lines == binary_job.log()[-len(lines) :]
    assert "\x1b" not in outcome.stdout
