"""Parameter Golf."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import sentencepiece


# >>> shared: files
class UserError(Exception):
    """A mistake that the user can mend. It is printed as one message, without a traceback."""


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary name that becomes `path` once the block ends well, so `path` is always whole."""
    partial = path.with_name(path.name + ".partial")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: dict) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(value, indent=2) + "\n")


def read_json(path: Path, version: int) -> dict:
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}): restore it or write it again") from None
    if not isinstance(value, dict) or value.get("format_version", version) != version:
        raise UserError(f"{path} is not in format version {version}: use the release that wrote it")
    return value


# <<< shared: files


# >>> shared: tokenizer
TITLE, ALLCAPS, CAPNEXT, ESCAPE = CASE_MARKERS = "\ue001", "\ue002", "\ue003", "\ue004"


def to_caseops(text: str) -> str:
    """Lower-cases ASCII words and keeps their case in marker characters."""

    def mark(match: re.Match) -> str:
        word = match[0]
        if word in CASE_MARKERS:
            return ESCAPE + word
        if len(word) > 1 and word.isupper():
            return ALLCAPS + word.lower()
        head = TITLE + word[0] if word[0].isupper() else word[0]
        tail = word[1:] if word[1:].islower() else "".join(CAPNEXT + c if c.isupper() else c for c in word[1:])
        return (head + tail).lower()

    return re.sub(f"[{TITLE}-{ESCAPE}]|(?<![a-z])[a-z]*[A-Z][A-Za-z]*", mark, text)


def from_caseops(text: str) -> str:
    pattern = f"{ESCAPE}(.)|{ALLCAPS}([a-z]*)|[{TITLE}{CAPNEXT}]([a-z]?)"
    return re.sub(pattern, lambda match: match[1] or (match[2] or match[3] or "").upper(), text)


class Tokenizer:
    """A SentencePiece `.model` or a byte-level BPE `.json` such as GPT-2's, and the UTF-8 length of each id."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise UserError(f"there is no tokenizer at {path}: name the one that the data was made with")
        self.path, self.byte_level = path, path.suffix == ".json"
        try:
            self._load_byte_level() if self.byte_level else self._load_sentencepiece()
        except Exception as error:  # both libraries raise bare exceptions
            raise UserError(f"{path} is not a usable tokenizer: {error}") from None
        self.vocab_size = len(self.lengths)

    def _load_byte_level(self) -> None:
        import tokenizers

        self.model = tokenizers.Tokenizer.from_file(str(self.path))
        self.model.encode_special_tokens = True  # text that spells the BOS token stays text
        (self.bos_id,) = self.model.get_added_tokens_decoder()
        self.lengths = np.array([len(self.model.id_to_token(i)) for i in range(self.model.get_vocab_size())])
        self.lengths[self.bos_id] = 0
        self.spaced = self.boundary = np.zeros(len(self.lengths), dtype=bool)
        self.caseops = False

    def _load_sentencepiece(self) -> None:
        self.model = model = sentencepiece.SentencePieceProcessor(model_file=str(self.path))
        ids = range(model.vocab_size())
        pieces = [model.id_to_piece(i) for i in ids]
        if "▁" not in pieces or model.bos_id() < 0:
            raise ValueError("it needs a BOS piece and a lone space piece (U+2581), or spaces count as 3 bytes")
        self.bos_id, self.caseops = model.bos_id(), set(CASE_MARKERS) <= set(pieces)
        self.boundary = np.array([model.is_control(i) or model.is_unknown(i) or model.is_unused(i) for i in ids])
        self.spaced = np.array([piece.startswith("▁") for piece in pieces])
        lengths = [1 if model.is_byte(i) else len(pieces[i].removeprefix("▁").encode()) for i in ids]
        self.lengths = np.where(self.boundary, 0, lengths)

    def encode(self, text: str) -> list[int]:
        if self.byte_level:
            return self.model.encode(text).ids
        return self.model.encode(to_caseops(text) if self.caseops else text)

    def decode(self, ids: list[int]) -> str:
        text = self.model.decode(ids)
        return from_caseops(text) if self.caseops else text

    def count_bytes(self, tokens: np.ndarray) -> np.ndarray:
        """Bytes of text behind each token of a stream. A space mark right after a boundary id is not text."""
        counts = self.lengths.astype(np.uint16)[tokens]
        counts[1:] += self.spaced[tokens[1:]] & ~self.boundary[tokens[:-1]]
        return counts


# <<< shared: tokenizer


# >>> shared: token shards
SHARD_MAGIC, SHARD_HEADER_BYTES, DATA_VERSION = 20240520, 1024, 1


def shard_header(count: int) -> bytes:
    return np.array([SHARD_MAGIC, 1, count], dtype="<i4").tobytes().ljust(SHARD_HEADER_BYTES, b"\0")


def write_shard(path: Path, tokens: np.ndarray) -> None:
    with replacing(path) as partial:
        partial.write_bytes(shard_header(len(tokens)) + tokens.astype("<u2").tobytes())


def read_shard(path: Path) -> np.ndarray:
    """Maps a shard's tokens into memory, after checking its header and length."""
    header = np.fromfile(path, dtype="<i4", count=3).tolist()
    if header[:2] != [SHARD_MAGIC, 1] or len(header) < 3:
        raise UserError(f"{path} is not a token shard (wrong header): download or prepare it again")
    size, expected = path.stat().st_size, SHARD_HEADER_BYTES + 2 * header[2]
    if size != expected:
        raise UserError(f"{path} has {size} bytes but its header needs {expected}: download or prepare it again")
    return np.memmap(path, dtype="<u2", mode="r")[SHARD_HEADER_BYTES // 2 :]


# <<< shared: token shards
