"""What a run writes: the log, the console, result.json and metrics.jsonl."""

import math
import os
import pty
import re
import termios
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import fields
from functools import partial

import pytest
import torch
from golf_runs import SCRIPT

import train_gpt_golf as golf

TIMES = r"train_time:\d+ms step_avg:\d+\.\d\dms"


def matches(pattern, lines):
    return [match.groups() for line in lines if (match := re.fullmatch(pattern, line))]


def test_the_log_is_the_source_then_the_setup_then_the_steps(unbroken):
    source, _, rest = unbroken.folder.with_suffix(".txt").read_text().partition("\n" + "=" * 100 + "\n")
    assert source + "\n" == SCRIPT.read_text()
    lines = rest.splitlines()
    assert lines[1] == f"Running PyTorch {torch.__version__}"
    assert {line.split("=")[0] for line in lines} >= {spec.name.upper() for spec in fields(golf.Settings)}
    starts = [
        "VOCAB_SIZE=32",
        "log:logs/test.txt ranks:1 hardware:CPU",
        "kernels:",
        "attention:sdpa",
        "train_shards: 2",
    ]
    starts += ["val_tokens: ", "model_params:", "compile_and_warmup_time:", "step:1/8", "layer_loop:enabled step:3 "]
    starts += ["step:8/8 val_loss", "peak memory allocated:", "diagnostic pre-quantization post-ema val_loss:"]
    starts += ["Total submission size", "diagnostic quantized val_loss:", "ttt_phased: total_docs:14"]
    starts += ["quantized_ttt_phased val_loss:", "total_eval_time:", "final_exact"]
    assert [start for line in lines for start in starts if line.startswith(start)] == starts


def test_step_lines_have_the_baselines_form_and_the_figures_of_the_metrics(job):
    lines = job.train(iterations=16, train_log_every=7, val_loss_every=6, prequant_only=True).log()
    losses = dict(job.metrics("train_loss"))
    assert list(losses) == list(range(1, 17)) and losses[16] < losses[1] - 0.3
    trained = matches(rf"step:(\d+)/16 train_loss:(\S+) {TIMES}", lines)
    assert trained == [(str(step), f"{losses[step]:.4f}") for step in (*range(1, 11), 14)]
    val_loss, val_bpb = dict(job.metrics("val_loss")), dict(job.metrics("val_bpb"))
    validated = matches(rf"step:(\d+)/16 val_loss:(\S+) val_bpb:(\S+) {TIMES}", lines)
    assert validated == [(str(step), f"{val_loss[step]:.4f}", f"{val_bpb[step]:.4f}") for step in (6, 12, 16)]


def test_the_result_holds_the_adapted_score_of_the_whole_validation_text(unbroken):
    result, targets = unbroken.result(), len(golf.read_shard(unbroken.data / "fineweb_val_000000.bin")) - 1
    size = golf.read_json(unbroken.data / "metadata.json", 1)["val_bytes"]
    assert [result[name] for name in ("val_tokens", "val_bytes", "steps", "format_version")] == [targets, size, 8, 1]
    assert result["val_bpb"] == pytest.approx(result["val_loss"] / math.log(2) * targets / size, rel=1e-12)
    assert all(result[name] > 0 for name in ("train_time_ms", "tokens_per_s", "peak_memory_mib"))
    figures = f"{result['val_loss']:.8f}", f"{result['val_bpb']:.8f}"
    assert (
        matches(r"(?:quantized_ttt_phased|final_exact) val_loss:(\S+) val_bpb:(\S+) .*", unbroken.log())
        == [figures] * 2
    )


def test_the_runs_folder(unbroken):
    names = ["final_model.ptz", "metrics.jsonl", "result.json", "settings.json"]
    assert sorted(os.listdir(unbroken.folder)) == [unbroken.checkpoint(6).name, unbroken.checkpoint(8).name, *names]
    assert os.listdir(unbroken.home) == ["logs"]


def test_runs_without_a_name_get_different_ones(job):
    for _ in range(2):
        job.train(run_id="", iterations=1, prequant_only=True)
    names = {path.parent.name for path in job.home.glob("logs/*/result.json")}
    assert len(names) == 2 and names == {path.stem for path in job.home.glob("logs/*.txt")}


def test_a_pipe_gets_the_logs_lines_once_and_plain(job):
    outcome = job.launch(ranks=2).succeeded()
    lines = [line for line in outcome.stdout.split("\n")[:-1] if not line.startswith("[Gloo]")]
    assert lines[0].startswith("log:") and lines == job.log()[-len(lines) :]
    assert "\x1b" not in outcome.stdout


def print_to(terminal):
    os.dup2(os.open(terminal, os.O_WRONLY | os.O_NOCTTY), 1)


def read_until_closed(descriptor):
    shown = b""
    with suppress(OSError):
        while part := os.read(descriptor, 4096):
            shown += part
    return shown.decode()


def test_a_terminal_also_gets_a_progress_bar(job):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(read_until_closed, screen)
        try:
            job.train(before=partial(print_to, os.ttyname(terminal)))
        finally:
            os.close(terminal)
    os.close(screen)
    shown = reading.result()
    assert re.search(r"training +\d+%\|.*\| \d\d:\d\d left, loss \d\.\d{4}, [\d,]+ tokens/s, MFU", shown), shown
    assert "adapting" in shown and "step:8/8 train_loss:" in shown
    assert not any("tokens/s" in line for line in job.log())
