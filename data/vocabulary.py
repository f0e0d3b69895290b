"""Finds or trains the tokenizer of a data set."""

import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import sentencepiece
from shared_blocks import CASE_MARKERS, Tokenizer, UserError, to_caseops

MIN_VOCAB_SIZE, MAX_VOCAB_SIZE = 512, 65_536  # room for 256 byte pieces and an alphabet; ids are uint16
PASSAGE_CHARS = 1000


def fetch_gpt2() -> Path:
    from huggingface_hub import hf_hub_download  # slow to import, and most runs need no Hub

    try:
        return Path(hf_hub_download("openai-community/gpt2", "tokenizer.json"))
    except Exception as error:  # the HTTP library's errors pass through, and that library changes between releases
        raise UserError(
            f"cannot download tokenizer.json of openai-community/gpt2 ({type(error).__name__}): "
            "check the network, or pass --tokenizer the path of a copy"
        ) from None


def copy_tokenizer(name: str, caseops: bool, folder: Path) -> Tokenizer:
    """Checks the tokenizer that --tokenizer names, and returns its copy in `folder`."""
    source = fetch_gpt2() if name == "gpt2" else Path(name)
    if not source.is_file():
        raise UserError(f"--tokenizer {name} is not a file: give gpt2, a SentencePiece .model or a tokenizer.json")
    tokenizer = Tokenizer(source)
    if tokenizer.vocab_size > MAX_VOCAB_SIZE:
        raise UserError(
            f"{name} has {tokenizer.vocab_size:,} ids, but shards hold {MAX_VOCAB_SIZE:,}: use a smaller one"
        )
    if tokenizer.byte_level and tokenizer.count_bytes(np.array(tokenizer.encode("a é😀"), dtype=int)).sum() != 8:
        raise UserError(f"{name} is not byte-level like GPT-2's, so bytes cannot be counted: use its .model file")
    if caseops and not tokenizer.caseops:
        raise UserError(f"{name} has no CaseOps markers: leave out --caseops, or train a tokenizer with --vocab-size")
    copy = folder / ("tokenizer.json" if tokenizer.byte_level else "tokenizer.model")
    return Tokenizer(shutil.copyfile(source, copy))


def passages(text: str) -> Iterator[str]:
    """Cuts a document, at spaces where it has any, into pieces short enough for the trainer."""
    # Literal markers are left out: a model that learned all four would be taken for a CaseOps model.
    for part in re.split(f"[{''.join(CASE_MARKERS)}▁]", text):
        yield from re.findall(rf"(?s).{{1,{PASSAGE_CHARS}}}(?= |\Z)|.{{{PASSAGE_CHARS}}}", part)


def train_tokenizer(sample: list[str], vocab_size: int, caseops: bool, folder: Path) -> Tokenizer:
    """Trains a BPE model that normalises nothing and spells unknown characters in bytes, so that it loses no text."""
    path = folder / "tokenizer.model"
    try:
        with path.open("wb") as file:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=map(to_caseops, sample) if caseops else iter(sample),
                model_writer=file,
                model_type="bpe",
                vocab_size=vocab_size,
                pad_id=0,
                bos_id=1,
                eos_id=2,
                unk_id=3,
                user_defined_symbols=list(CASE_MARKERS) if caseops else [],
                byte_fallback=True,
                split_digits=True,
                character_coverage=0.999,
                required_chars="▁",
                normalization_rule_name="identity",
                remove_extra_whitespaces=False,
                add_dummy_prefix=False,
                max_sentence_length=8 * PASSAGE_CHARS,
                num_threads=1,  # the model file records this number
                minloglevel=2,
            )
    except (RuntimeError, ValueError) as error:
        raise UserError(explain_failure(str(error), vocab_size)) from None
    return Tokenizer(path)


def explain_failure(message: str, vocab_size: int) -> str:
    if most := re.search(r"<= (\d+)", message):
        smaller = f"--vocab-size {most[1]}" if int(most[1]) >= MIN_VOCAB_SIZE else "--tokenizer gpt2"
        return f"the training text is too short for --vocab-size {vocab_size}: add text, or pass {smaller}"
    if least := re.search(r"\d+ vs (\d+)", message):
        return f"--vocab-size {vocab_size} cannot hold the training text's alphabet: pass at least {least[1]}"
    return f"no tokenizer can be trained on this text ({message}): add text, or pass --tokenizer"
