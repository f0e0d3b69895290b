"""The medium track's log, whose lines third parties parse, and its other files."""

import math
import re
from dataclasses import fields

import pytest
from medium_runs import SCRIPT, Job, row_losses
from runs import assert_identical

import train_gpt_medium as medium

TIMES = r"train_time:(?P<ms>\d+)ms step_avg:(?P<average>\d+\.\d\d)ms( \S+)*"
STEP = re.compile(r"step:(?P<step>\d+)/12 (val_loss:(?P<loss>\d+\.\d{4}) )?" + TIMES)


@pytest.fixture(scope="module")
def launched(tmp_path_factory, bpe_data):
    job = Job(tmp_path_factory.mktemp("logged"), bpe_data)
    return job, job.launch(ranks=2, val_loss_every=5, iteration=3).succeeded().stdout.splitlines()


def test_the_log_starts_with_the_source_the_versions_and_every_setting(launched):
    job, printed = launched
    assert (job.home / "logs/test.txt").read_text().startswith(SCRIPT.read_text() + "=" * 100 + "\nRunning Python ")
    lines = job.log()
    assert lines[1].startswith("Running PyTorch ") and lines[2].startswith("Running Triton version ")
    assert {spec.name.upper() for spec in fields(medium.Settings)} <= {line.split("=")[0] for line in lines}
    assert "logs/test.txt" in printed[0] and "did you mean ITERATIONS?" in printed[1]
    for start in (
        "kernels:twins",
        "attention:sdpa",
        "fp8:off",
        "compile_and_warmup_time:",
        "train_shards:2 val_tokens:300",
    ):
        assert sum(line.startswith(start) for line in lines) == 1, start


def test_step_lines_have_the_records_format(launched):
    job, printed = launched
    lines = [line for line in job.log() if line.startswith("step:")]
    assert lines == [line for line in printed if line.startswith("step:")]
    found = list(map(STEP.fullmatch, lines))
    assert [int(x["step"]) for x in found if not x["loss"]] == [*range(1, 13)]
    assert [int(x["step"]) for x in found if x["loss"]] == [0, 5, 10, 12]
    assert found[0]["ms"] == "0" and float(found[0]["loss"]) == pytest.approx(math.log(512), abs=0.02)
    assert found[-1]["loss"] == f"{job.result()['val_loss']:.4f}"
    for x in found:
        assert float(x["average"]) == pytest.approx(int(x["ms"]) / max(int(x["step"]), 1), abs=0.51)
    assert sum(bool(re.fullmatch(r"peak memory allocated: \d+ MiB reserved: \d+ MiB", line)) for line in printed) == 1


def test_the_result(launched):
    job, result = launched[0], launched[0].result()
    assert (result["format_version"], result["steps"], result["val_tokens"]) == (1, 12, 300)
    assert result["val_loss"] == job.metrics("val_loss")[-1][1] < job.metrics("val_loss")[0][1]
    assert result["tokens_per_s"] == pytest.approx(
        1000 * (64 + 128 + 192 + 9 * 256) / result["train_time_ms"], rel=0.02
    )
    assert result["peak_memory_mib"] > 0
    others = {job.checkpoint(10).name, job.checkpoint(12).name, "model.safetensors", "settings.json", "metrics.jsonl"}
    assert {path.name for path in job.folder.iterdir()} == {"result.json", *others}


def test_validation_uses_the_windows_of_its_step_and_the_final_ones_at_the_end(medium_job, medium_unbroken):
    medium_job.train(val_loss_every=2, before=note_windows)
    windows = (medium_job.home / "windows").read_text().split()
    assert windows == ["1,3", "5,11", "7,15", "9,19", "11,23", "11,23", "11,27"]
    assert_identical(medium_job.state(), medium_unbroken.state())


def note_windows():
    score = medium.score

    def noted(run, model, tables, sight, *rest):
        with open("windows", "a") as file:
            print(f"{sight.short},{sight.long}", file=file)
        return score(run, model, tables, sight, *rest)

    medium.score = noted


def test_the_saved_model_gives_the_final_score(medium_unbroken):
    tokens, scorer = medium.read_shard(medium_unbroken.data / "fineweb_val_000000.bin"), medium_unbroken.saved()
    total = sum(row_losses(*scorer, tokens[start : start + 129]).sum().item() for start in (0, 128, 256))
    assert medium_unbroken.result()["val_loss"] == pytest.approx(total / 300, abs=1e-5)


def test_the_warm_up_leaves_no_trace(medium_job, medium_unbroken):
    assert_identical(medium_job.train(before=skip_the_warm_up).state(), medium_unbroken.state())


def skip_the_warm_up():
    medium.warm_up = lambda run, shards: None
