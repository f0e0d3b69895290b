"""Helpers for the tests of train_moe.py: small models and data, and launches of this script."""

import json
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import runs
import torch
from runs import VOCAB_SIZE, Lines, assert_identical, cpu_world, documents

import train_moe as moe

SCRIPT = Path(moe.__file__).resolve()
SHAPE = {
    **{"d_model": 32, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "max_len": 16, "local_window_size": 5},
    **{"n_nano_experts": 4, "nano_hidden": 8, "n_midi_experts": 6, "midi_hidden": 16},
    **{"n_macro_experts": 3, "macro_hidden": 40},
}
# On the data of runs.write_data an epoch has 5 steps. The noise ends after step 7, and the boost outlasts the run.
SMALL = SHAPE | {
    **{"iterations": 8, "max_wallclock_seconds": 0, "batch_rows": 11, "checkpoint_every": 2, "full_run_steps": 8},
    **{"warmup_steps": 2, "router_noise_steps": 7, "macro_warmup_steps": 12, "train_log_every": 2, "val_loss_every": 4},
    **{"muon_lr": 0.01, "muon_min_lr": 0.001, "adamw_lr": 0.02, "adamw_min_lr": 0.002},
}
STREAM = documents(*[23, 5, 40, 2, 17] * 6)  # 33 rows, of which the last is short
MOMENT = moe.Moment(muon_lr=0.01, adamw_lr=0.02, noise=0.5, boost=0.2)
TIMES = {"t", "elapsed_h", "tok_per_sec", "sec_per_step"}

on_ranks, command = partial(runs.on_ranks, moe), partial(runs.command, script=SCRIPT)


class Job(runs.Job):
    script, settings = moe, SMALL

    def lines(self, words):
        return [line for line in self.log() if words in line]

    def records(self, *kinds):
        """Of the reference's file of metrics."""
        (path,) = self.folder.glob("metrics_session*.jsonl")
        return [row for row in map(json.loads, path.read_text().splitlines()) if row["kind"] in kinds]

    def stored(self, name=moe.MODEL_FILE):
        """A model file's tensors and facts."""
        return moe.unpack_tensors((self.folder / name).read_bytes(), self.folder / name, moe.RUN_VERSION)


def small_settings(**changes):
    return moe.Settings(**SMALL | {"vocab_size": VOCAB_SIZE} | changes)


def new_trainer(world=None, **changes):
    cfg = small_settings(**changes)
    run = moe.Run(cfg, world or cpu_world(), Lines(), moe.Ops(), cfg.micro_batch_tokens or 4096)
    return moe.Trainer(run, moe.ShardRows([STREAM], Path("stream"), cfg.max_len))


def scrambled_trainer(world=None, **changes):
    """With weights so large that every path matters, and no norm's scale at 1. A tensor's name is its seed."""
    trainer = new_trainer(world, **changes)
    state = dict(trainer.pieces())
    for name, x in trainer.model.w.items():
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        state[f"weights.{name}"] = name.endswith("norm") + 0.2 * torch.randn(x.shape, generator=generator)
    trainer.load(state)
    return trainer


def take_step(trainer, step=0, **changes):
    """Returns the loss and the gradient's norm. `changes` replace values of the schedule."""
    return trainer.step(step, MOMENT._replace(**changes)).readback.read()


def random_rows(count, length=17, seed=0):
    return np.random.default_rng(seed).integers(VOCAB_SIZE, size=(count, length))


def packed(rows, length=16):
    return moe.pack(list(rows), length, torch.device("cpu"))


def write_arrays(folder, train, val, metadata=None):
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / "train_tokens.npy", train)
    np.save(folder / "val_tokens.npy", val)
    if metadata is not None:
        (folder / "metadata.json").write_text(json.dumps(metadata))
    return folder


def timeless(records):
    return [{name: value for name, value in row.items() if name not in TIMES} for row in records]


def assert_close_by_size(actual, expected, tolerance=1e-4):
    """Each tensor is measured by its own size, since gradients and optimizer states differ by orders of magnitude."""
    assert actual.keys() == expected.keys()
    for name, x in expected.items():
        allowed = tolerance * x.abs().max().item()
        torch.testing.assert_close(actual[name], x, rtol=0, atol=allowed, msg=partial("{}: {}".format, name))


def assert_same_run(job, expected):
    assert_identical(job.state(), expected.state())
    for name in ("train_loss", "grad_norm", "lr_scale", "val_loss"):
        assert job.metrics(name) == expected.metrics(name)
    assert timeless(job.records("train", "val", "final")) == timeless(expected.records("train", "val", "final"))
    for name in (moe.MODEL_FILE, moe.BEST_FILE):
        assert_identical(job.stored(name)[0], expected.stored(name)[0])


@torch.no_grad()
def named_gradients(trainer):
    """Under the reference's names, and in its layout."""
    holder = trainer.run.new_model()
    for name, x in trainer.model.w.items():
        holder.w[name].copy_(x.grad)
    return moe.copy_weights(holder)
