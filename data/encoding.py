"""Turns a document into ids, and into the bytes of text that each id stands for."""

import re
from collections.abc import Iterator

import numpy as np
from documents import Document
from shared_blocks import CASE_MARKERS, Tokenizer, UserError, to_caseops

# A marker, or the escape with the literal marker that follows it. The first three bytes were not in the document.
MARKER = re.compile("|".join([CASE_MARKERS[3] + "...", *CASE_MARKERS[:3]]).encode())


def keeps_text(tokenizer: Tokenizer) -> bool:
    """Whether this is a SentencePiece model that has byte pieces, normalises nothing and adds no space."""
    model, probe = tokenizer.model, " a  ﬁ\t\n "
    if tokenizer.byte_level:
        return False
    return model.is_byte(model.piece_to_id("<0x20>")) and model.normalize(probe) == probe.replace(" ", "▁")


class Encoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.verbatim = tokenizer, keeps_text(tokenizer)

    def _byte_id(self, byte: int) -> int:
        return self.tokenizer.model.piece_to_id(f"<0x{byte:02X}>")

    def _parts(self, text: str) -> Iterator[tuple[str, list[int]]]:
        """The text in parts, each with its byte pieces if the model would get it wrong.

        SentencePiece reads a literal U+2581 as a space, and a space mark after BOS is counted as no byte. A model that
        loses text anyway is left alone, so that its ids stay those of its published shards.
        """
        special = self.verbatim and (text.startswith(" ") or "▁" in text)
        for index, part in enumerate(re.split("(^ |▁)", text) if special else [text]):
            yield part, [self._byte_id(byte) for byte in part.encode()] if index % 2 else []

    def ids(self, document: Document) -> np.ndarray:
        ids = [self.tokenizer.bos_id]
        for part, spelled in self._parts(document.text):
            ids += spelled or self.tokenizer.encode(part)
        return np.array(ids, dtype="<u2")

    def byte_counts(self, document: Document, ids: np.ndarray) -> np.ndarray:
        if not self.tokenizer.caseops:
            return self.tokenizer.count_bytes(ids)
        counts = [0]
        for part, spelled in self._parts(document.text):
            counts += [0] * (len(spelled) - 1) + [len(spelled)] if spelled else self._source_bytes(part)
        if max(counts) > np.iinfo(np.uint16).max:
            raise UserError(f"{document.place}: one token stands for {max(counts):,} bytes: shorten that run of spaces")
        return np.array(counts, dtype="<u2")

    def _source_bytes(self, text: str) -> list[int]:
        """The length of each token's span in the text as it was before the CaseOps transform."""
        marked = to_caseops(text).encode()
        original = np.ones(len(marked), dtype=bool)
        for marker in MARKER.finditer(marked):
            original[marker.start() : marker.start() + 3] = False
        before = np.concatenate([[0], np.cumsum(original)])
        offsets = self.tokenizer.model.encode(marked, return_type="offset_mapping", return_bytes=True)["offsets"]
        spans = np.array(offsets, dtype=np.int64).reshape(-1, 2)
        return (before[spans[:, 1]] - before[spans[:, 0]]).tolist()
