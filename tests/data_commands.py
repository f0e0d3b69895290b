"""Helpers for the tests of the commands in data/."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import sentencepiece

from train_gpt_golf import CASE_MARKERS, Tokenizer, read_shard

DATA = Path(__file__).resolve().parent.parent / "data"
# A tokenizer.json that loads, but knows two letters only.
LETTERS_JSON = json.dumps(
    {
        "version": "1.0",
        "added_tokens": [
            {"id": 2, "content": "<|endoftext|>", "special": True}
            | dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
        ],
        "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "<|endoftext|>": 2}, "merges": []},
    }
).encode()


def start(command: str, *arguments: object, cwd: Path, **variables: str) -> subprocess.Popen:
    line = [sys.executable, str(DATA / f"{command}.py"), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(line, cwd=cwd, env=os.environ | variables, text=True, start_new_session=True, **pipes)


def finish(process: subprocess.Popen) -> tuple[int, str]:
    """The exit status and everything that the command printed."""
    output = "".join(process.communicate(timeout=300))
    assert "Traceback" not in output
    return process.returncode, output


def prose(count: int, seed: int = 0) -> list[str]:
    """Distinct documents in a made-up language, with all of CaseOps' kinds of word."""
    rng = random.Random(seed)
    syllables = [first + second for first in "bcdfghklmnprstxy" for second in "aeiou"]
    cases = [str.lower] * 6 + [str.title, str.upper]

    def sentence() -> str:
        return " ".join(rng.choice(cases)("".join(rng.choices(syllables, k=rng.randint(1, 3)))) for _ in range(12))

    return [f"{sentence()}.\n{sentence()} {index}." for index in range(count)]


def write_jsonl(path: Path, documents: list[str]) -> Path:
    path.write_text("".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in documents), "utf-8")
    return path


def write_normalising_model(path: Path, caseops: bool) -> Path:
    """A small model with the settings of the Parameter Golf tokenizers, which collapse whitespace."""
    with path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(text.lower() for text in [*prose(50), *["the nasa iphone mcdonald i"] * 50]),
            model_writer=file,
            model_type="bpe",
            vocab_size=400,
            pad_id=0,
            unk_id=3,
            byte_fallback=True,
            add_dummy_prefix=False,
            user_defined_symbols=list(CASE_MARKERS) if caseops else [],
            minloglevel=2,
        )
    return path


def contents(folder: Path) -> dict[str, bytes]:
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Dataset:
    """A prepared folder, read as the scripts read it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.metadata = json.loads((folder / "metadata.json").read_text())
        self.tokenizer = Tokenizer(folder / self.metadata["tokenizer"])

    def shards(self, name: str) -> list[np.ndarray]:
        return [read_shard(path) for path in sorted(self.folder.glob(f"fineweb_{name}_[0-9]*.bin"))]

    def stream(self, name: str) -> np.ndarray:
        return np.concatenate(self.shards(name))

    def by_document(self, side: str, values: np.ndarray) -> list[list[int]]:
        starts = np.flatnonzero(self.stream(side) == self.tokenizer.bos_id)
        assert starts[0] == 0
        return [part.tolist() for part in np.split(values, starts[1:])]

    def ids(self, side: str) -> list[list[int]]:
        return self.by_document(side, self.stream(side))

    def texts(self, side: str) -> list[str]:
        return [self.tokenizer.decode(ids[1:]) for ids in self.ids(side)]

    def byte_counts(self) -> list[list[int]]:
        counts = (
            self.stream("val_bytes") if self.metadata["caseops"] else self.tokenizer.count_bytes(self.stream("val"))
        )
        return self.by_document("val", counts)
