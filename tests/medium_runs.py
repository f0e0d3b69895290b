"""Helpers for the tests of train_gpt_medium.py: small data, small models, and launches of this script."""

import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import runs
import torch
from byte_bpe import random_text, write_bpe
from runs import Lines, write_shard

import train_gpt_medium as medium

SCRIPT = Path(medium.__file__).resolve()
BOS, VOCAB_SIZE, CLASSES = 499, 500, 512
SMALL = {
    **{"num_layers": 6, "model_dim": 16, "num_heads": 2, "mlp_mult": 2, "bigram_mult": 1, "mixer_dim": 4},
    **{"iterations": 12, "train_batch_tokens": 256, "batch_rows": 4, "train_seq_len": 48, "window_block": 1},
    **{"val_seq_len": 128, "val_loss_every": 0, "checkpoint_every": 2},
}
RANKS = [1, 2, 3, pytest.param(4, marks=pytest.mark.slow)]

on_ranks, command = partial(runs.on_ranks, medium), partial(runs.command, script=SCRIPT)


class Job(runs.Job):
    script, settings = medium, SMALL

    def saved(self):
        """The finished model in this process: its run, itself and its tables."""
        path = self.folder / "model.safetensors"
        stored, facts = medium.unpack_tensors(path.read_bytes(), path, medium.RUN_VERSION)
        run = small_run(**facts["shape"])
        return run, *medium.load_model(run, stored)


def write_bpe_data(folder):
    """Training shards that run out in the middle of a small run, and 300 validation targets."""
    folder.mkdir(parents=True, exist_ok=True)
    rng, tokenizer = random.Random(1), medium.Tokenizer(write_bpe(folder / "tokenizer.json", VOCAB_SIZE))
    for name, size in {"train_000001": 900, "train_000002": 800, "val_000000": 301}.items():
        texts = (random_text(rng, rng.randint(1, 40)) for _ in range(60))
        tokens = np.array([token for text in texts for token in (BOS, *tokenizer.encode(text))])
        write_shard(folder / f"fineweb_{name}.bin", tokens[:size])
    medium.write_json(folder / "metadata.json", {"format_version": 1, "tokenizer": "tokenizer.json"})
    return folder


def documents(*lengths, seed=0, ids=BOS):
    """A stream of random documents with these numbers of tokens, BOS included."""
    rng = np.random.default_rng(seed)
    return np.concatenate([[BOS, *rng.integers(0, ids, length - 1)] for length in lengths]).astype(np.uint16)


def small_run(world=None, **changes):
    cfg = medium.Settings(**SMALL | {"vocab_size": VOCAB_SIZE} | changes)
    return medium.Run(cfg, world or runs.cpu_world(), Lines(), BOS, medium.Ops(), cfg.micro_batch_tokens or 4096)


def new_trainer(world=None, **changes):
    return medium.Trainer(small_run(world, **changes), [documents(*[23, 5, 60, 2, 17] * 40)])


def scrambled_trainer(world=None, **changes):
    """With no weight at its initial value, at which whole paths are switched off. It is the same on any ranks."""
    trainer, generator = new_trainer(world, **changes), torch.Generator().manual_seed(0)
    for name, x, dim, length in trainer.parts():
        if name.startswith("weights."):
            shape = [length if axis == dim else size for axis, size in enumerate(x.shape)]
            spread = 0.5 * shape[-1] ** -0.5 if name.split(".")[1] in ("attention", "mlp", "mixer_in") else 0.3
            noise = spread * torch.randn(shape, generator=generator)
            x += noise if dim is None else medium.own_part(trainer.run.world, noise, dim)
    trainer.publish()
    return trainer


def scrambled_model(world=None, **changes):
    """A run, a model and its tables."""
    trainer = scrambled_trainer(world, **changes)
    return trainer.run, trainer.model, trainer.whole_tables()


def take_step(trainer, step, **changes):
    """Returns the loss and the gradient's norm. `changes` replace the schedule's values."""
    return trainer.step(step, medium.schedule(trainer.run.cfg, step)._replace(**changes)).readback.read()


def row_losses(run, model, tables, row, sight=None, mask=None):
    return medium.token_losses(run, model, tables, sight or medium.final_sight(run.cfg), [row], mask)


def of_kind(state, kind):
    """The tensors of one kind in a trainer's state, by their owners' names."""
    return {name.split(".")[1]: x for name, x in state.items() if name.startswith(f"{kind}.")}


def distance(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()
