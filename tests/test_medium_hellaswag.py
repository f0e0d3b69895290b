"""HellaSwag accuracy in MODE=eval."""

import json
import random
from unittest import mock

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from byte_bpe import random_text
from medium_runs import BOS, row_losses, scrambled_model

import train_gpt_medium as medium

TASK = {"ctx": "The sea", "endings": ["a", "b", "c", "d"], "label": 2}


def quiz(scorer, data, count):
    """Tasks whose label is the ending that the model finds likeliest per token, but for every fifth."""
    rng, tokenizer, tasks = random.Random(0), medium.Tokenizer(data / "tokenizer.json"), []
    for number in range(count):
        text, endings = (
            random_text(rng, rng.randint(0, 8)),
            [random_text(rng, size) for size in rng.sample(range(1, 9), 4)],
        )
        context = [BOS, *tokenizer.encode(text)]
        rows = [np.array(context + tokenizer.encode(" " + ending)) for ending in endings]
        best = int(np.argmin([row_losses(*scorer, row)[len(context) - 1 :].mean() for row in rows]))
        tasks.append({"ind": number, "ctx": text, "endings": endings, "label": (best + (number % 5 == 0)) % 4})
    return tasks


def write(path, tasks):
    if path.suffix == ".parquet":  # the Hub's file has its labels as text
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([x | {"label": str(x["label"])} for x in tasks]), path)
    else:
        path.write_text("".join(json.dumps(task) + "\n" for task in tasks) + "\n")
    return path


def test_the_accuracy_is_that_of_scoring_each_ending_alone(tmp_path, bpe_data):
    scorer = scrambled_model()
    tasks = medium.read_hellaswag(str(write(tmp_path / "tasks.jsonl", quiz(scorer, bpe_data, 70))))
    assert medium.hellaswag(*scorer, medium.Tokenizer(bpe_data / "tokenizer.json"), tasks) == 0.8


@pytest.mark.parametrize(("name", "ranks", "count"), [("a.jsonl", None, 10), ("a.parquet", 2, 5), ("a.jsonl", 3, 2)])
def test_eval_reports_it(medium_finished, name, ranks, count):
    path = write(medium_finished.home / name, quiz(medium_finished.saved(), medium_finished.data, count))
    result = medium_finished.evaluate(ranks=ranks, hellaswag=path)
    assert (result["hellaswag"], result["hellaswag_tasks"]) == (0.5 if count == 2 else 0.8, count)


@pytest.mark.parametrize(
    "line",
    [b"{", b"[]", b"7", b"\xff", b'{"ctx": "a"}', b'{"ctx": "a", "endings": ["a", "b", "c", "d"], "label": Infinity}']
    + [
        json.dumps(TASK | x).encode()
        for x in ({"label": 4}, {"label": ""}, {"label": None}, {"ctx": 3}, {"ctx": "\ud800"})
    ]
    + [json.dumps(TASK | {"endings": x}).encode() for x in ("abcd", ["a"] * 3, ["a", "b", "c", None])],
    ids=lambda line: "",
)
def test_a_bad_task_is_refused_by_its_line(tmp_path, line):
    (tmp_path / "tasks.jsonl").write_bytes(json.dumps(TASK).encode() + b"\n\n" + line)
    with pytest.raises(medium.UserError, match=r"tasks\.jsonl, line 3"):
        medium.read_hellaswag(str(tmp_path / "tasks.jsonl"))


def test_bad_files_are_refused_by_name(tmp_path):
    (tmp_path / "empty.jsonl").write_text("\n")
    (tmp_path / "text.parquet").write_text("not Parquet")
    write(tmp_path / "unlabelled.parquet", [TASK | {"label": ""}])
    for name in ("empty.jsonl", "text.parquet", "unlabelled.parquet", "absent.jsonl"):
        with pytest.raises(medium.UserError, match=name):
            medium.read_hellaswag(str(tmp_path / name))


def test_a_bad_file_stops_all_ranks_before_any_scoring(medium_finished):
    outcome = medium_finished.reopen("eval", ranks=2, hellaswag="absent.jsonl")
    assert "absent.jsonl" in outcome.refusal() and not outcome.stdout


def test_hub_is_the_validation_set_of_the_authors_repository(tmp_path):
    with mock.patch("huggingface_hub.hf_hub_download", return_value=str(write(tmp_path / "a.parquet", [TASK]))) as get:
        assert medium.read_hellaswag("hub") == [tuple(TASK.values())]
        get.assert_called_once_with("Rowan/hellaswag", "data/validation-00000-of-00001.parquet", repo_type="dataset")
        get.side_effect = ConnectionError
        with pytest.raises(medium.UserError, match="cannot download.*set HELLASWAG to a copy"):
            medium.read_hellaswag("hub")
