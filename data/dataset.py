"""Writes a data set's folder: shards, and the metadata that marks it as finished."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from shared_blocks import DATA_VERSION, UserError, shard_header, write_json

METADATA, STAGING = "metadata.json", ".unfinished"


def write_metadata(folder: Path, tokenizer: str, vocab_size: int, bos_id: int, caseops: bool, **more: object) -> None:
    described = {"tokenizer": tokenizer, "vocab_size": vocab_size, "bos_id": bos_id, "caseops": caseops}
    write_json(folder / METADATA, {"format_version": DATA_VERSION, **described, **more})


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Yields a hidden folder inside `folder`, which is this process's alone and is gone afterwards."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file: give --out a folder")
    created = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    lock = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        raise UserError(f"another command is writing to {folder}: wait for it, or choose another --out") from None
    stage = folder / STAGING
    try:
        shutil.rmtree(stage, ignore_errors=True)  # left by a run that was killed
        stage.mkdir()
        yield stage
    finally:
        shutil.rmtree(stage, ignore_errors=True)
        if created:
            with suppress(OSError):
                folder.rmdir()  # succeeds only if nothing was finished
        os.close(lock)


@contextmanager
def new_dataset(folder: Path) -> Iterator[Path]:
    """Yields a place to write files, which move to the empty `folder` only if the block ends well."""
    with staging(folder) as stage:
        if present := sorted(path.name for path in folder.iterdir() if path != stage):
            raise UserError(f"{folder} is not empty (it holds {present[0]}): delete it, or choose another --out")
        yield stage
        for path in stage.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        for path in sorted(stage.iterdir(), key=lambda path: (path.name == METADATA, path.name)):
            path.rename(folder / path.name)


class ShardWriter:
    """Appends whole documents to numbered shards of at most `limit` tokens. A longer document gets its own shard."""

    def __init__(self, folder: Path, name: str, limit: int) -> None:
        self.folder, self.name, self.limit = folder, name, limit
        self.shards = self.filled = 0

    def write(self, values: np.ndarray, lengths: np.ndarray) -> None:
        while len(lengths):
            if not self.shards or self.filled + lengths[0] > self.limit:
                self.shards, self.filled = self.shards + 1, 0
            documents = max(1, int(np.searchsorted(np.cumsum(lengths), self.limit - self.filled, side="right")))
            count = int(lengths[:documents].sum())
            self._append(values[:count])
            values, lengths = values[count:], lengths[documents:]

    def _append(self, values: np.ndarray) -> None:
        path = self.folder / f"fineweb_{self.name}_{self.shards - 1:06d}.bin"
        with path.open("r+b" if self.filled else "wb") as file:
            self.filled += len(values)
            file.write(shard_header(self.filled))
            file.seek(0, os.SEEK_END)
            file.write(values.tobytes())
