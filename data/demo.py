"""Builds small data sets for trying the scripts, from the prose in Python's standard library. It needs no network.

python data/demo.py --out data/demo
"""

import json
import random
import tempfile
from pathlib import Path

import prepare_text
from command import new_parser, run_command
from dataset import METADATA, shard_lengths
from shared_blocks import DATA_VERSION, UserError, read_json
from stdlib_prose import stdlib_documents

VOCAB_SIZE = 1024
VAL_DOCUMENTS = 64  # few, because the tiny preset adapts to each of them on a CPU


def is_complete(folder: Path) -> bool:
    """Whether `folder` holds a finished data set. A damaged one is refused, and left for its owner to delete."""
    if not (folder / METADATA).is_file():
        return False
    metadata = read_json(folder / METADATA, DATA_VERSION)
    whole = (folder / metadata.get("tokenizer", "")).is_file() and all(
        metadata.get(f"{side}_tokens") == sum(shard_lengths(folder, side)) for side in ("train", "val")
    )
    if not whole:
        raise UserError(f"{folder} lacks files that its {METADATA} describes: delete the folder to build it again")
    return True


def build_text(folder: Path) -> None:
    documents = stdlib_documents()
    random.Random(0).shuffle(documents)  # loaders read in order, and a short run should see more than a few modules
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "stdlib.jsonl")
        source.write_text("".join(json.dumps({"text": document}) + "\n" for document in documents))
        prepare_text.main([str(source), f"--out={folder}", f"--vocab-size={VOCAB_SIZE}", f"--val-docs={VAL_DOCUMENTS}"])


def main(argv: list[str]) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="the token shards go to DIR/text")
    text = parser.parse_args(argv).out / "text"
    if is_complete(text):
        print(f"{text} is already complete")
    else:
        build_text(text)


if __name__ == "__main__":
    run_command(main)
