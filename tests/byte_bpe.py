"""A small byte-level BPE in GPT-2's file format, and random texts that try the rules by which it splits words."""

import json
import random
import re
from collections import Counter
from itertools import pairwise

END = "<|endoftext|>"
PIECES = (
    *("the", "then", "there", "these", "sea", "seas", "all", "tell", "rest", "very", "am", "add", "The", "aaaa", "e"),
    *("s", "t", "re", "ve", "m", "ll", "l", "d", "'s", "'t", "'re", "'ve", "'m", "'ll", "'d", "'S", "'", "''"),
    *("1", "11", "19", "2000", "3.14", ".", "...", ",", "!", "?!", "--", '"', "(", ")", "_", "<|", "|>"),
    *(" ", "  ", "    ", "\n", "\n\n", "\t", "\u00a0", "é", "café", "море", "海", "😀", "٣", "²", "’s"),
)


def random_text(rng, pieces):
    return "".join(rng.choice(["", " "]) + piece for piece in rng.choices(PIECES, k=pieces))


def byte_characters():
    """The character that stands for each byte."""
    visible, stand_ins = {*range(33, 127), *range(161, 173), *range(174, 256)}, iter(range(256, 512))
    return [chr(byte if byte in visible else next(stand_ins)) for byte in range(256)]


def learn_merges(count):
    rng, characters, merges = random.Random(0), byte_characters(), []
    found = re.findall(
        r"'(?:s|t|re|ve|m|ll|d)| ?[^\W\d_]+| ?\d+| ?(?:[^\s\w]|_)+|\s+(?!\S)|\s+", random_text(rng, 1500)
    )
    words = Counter(tuple(characters[byte] for byte in word.encode()) for word in found)

    def merged(word, pair):
        parts = []
        for part in word:
            parts += [parts.pop() + part] if parts and (parts[-1], part) == pair else [part]
        return tuple(parts)

    for _ in range(count):
        pairs = Counter()
        for word, times in words.items():
            for pair in pairwise(word):
                pairs[pair] += times
        merges.append(best := pairs.most_common(1)[0][0])
        words = {merged(word, best): times for word, times in words.items()}
    return merges


def write_bpe(path, size):
    """The last id starts documents."""
    merges = learn_merges(size - 257)
    vocabulary = {text: i for i, text in enumerate([*byte_characters(), *map("".join, merges), END])}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    special = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    spec = {"version": "1.0", "added_tokens": [{"id": size - 1, "content": END} | special]}
    spec |= {"pre_tokenizer": byte_level, "decoder": byte_level}
    spec |= {"model": {"type": "BPE", "vocab": vocabulary, "merges": [" ".join(pair) for pair in merges]}}
    path.write_text(json.dumps(spec))
    return path
