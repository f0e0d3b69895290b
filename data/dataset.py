"""Writes a data set's folder: shards, and the metadata that marks it as finished."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from shared_blocks import DATA_VERSION, Tokenizer, UserError, read_shard, shard_header, write_json

METADATA, STAGING = "metadata.json", ".unfinished"


def write_metadata(folder: Path, tokenizer: Tokenizer, **more: object) -> None:
    metadata = {
        "format_version": DATA_VERSION,
        "tokenizer": os.path.relpath(tokenizer.path.parent.resolve() / tokenizer.path.name, folder.resolve()),
        "vocab_size": tokenizer.vocab_size,
        "bos_id": tokenizer.bos_id,
        "caseops": tokenizer.caseops,
    }
    write_json(folder / METADATA, metadata | more)


def shard_lengths(folder: Path, name: str) -> list[int]:
    """Checks the header and size of each shard called `name`, and returns their token counts."""
    return [len(read_shard(path)) for path in sorted(folder.glob(f"fineweb_{name}_[0-9]*.bin"))]


@contextmanager
def owning(folder: Path) -> Iterator[None]:
    """Makes `folder` and keeps other data commands out of it. A new folder that stays empty is removed again."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file: give --out a folder")
    with ExitStack() as cleanup:
        created = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(folder, os.O_RDONLY)
        cleanup.callback(os.close, lock)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another command is writing to {folder}: wait for it, or choose another --out") from None
        try:
            yield
        finally:
            if created and not any(folder.iterdir()):
                folder.rmdir()


def publish(path: Path, target: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
    shutil.move(path, target)


@contextmanager
def new_dataset(folder: Path) -> Iterator[Path]:
    """Yields a place to write files, which move to the empty `folder` only if the block ends well."""
    stage = folder / STAGING
    with owning(folder):
        if present := sorted(path.name for path in folder.iterdir() if path != stage):
            raise UserError(f"{folder} is not empty (it holds {present[0]}): delete it, or choose another --out")
        shutil.rmtree(stage, ignore_errors=True)  # left by a run that was killed
        try:
            stage.mkdir()
            yield stage
            # Shards without metadata are usable too, so validation, which every script needs, also comes late.
            for path in sorted(stage.iterdir(), key=lambda path: (path.name == METADATA, "_val_" in path.name)):
                publish(path, folder / path.name)
        finally:
            shutil.rmtree(stage, ignore_errors=True)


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
