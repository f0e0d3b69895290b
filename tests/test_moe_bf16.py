"""The precision that a GPU has: bf16 matmuls, with fp32 master weights."""

import signal
from functools import partial

import pytest
import torch
from moe_runs import Job, assert_same_run, new_trainer, take_step
from runs import cpu_world, stop_in_step

import train_moe as moe


def product(a, b):
    """Only a GPU gives fp32 from bf16 operands."""
    return a.float() @ b.float()


def in_bf16(stop=None):
    moe.World.dtype, moe.matmul_fp32 = property(lambda _: torch.bfloat16, lambda *_: None), product
    if stop:
        stop_in_step(moe.Training, stop, signal.SIGTERM)


@pytest.mark.parametrize("ranks", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_a_run_saves_resumes_scores_and_samples(moe_job, moe_unbroken, ranks):
    whole = Job(moe_job.home / "whole", moe_job.data).train(before=in_bf16, ranks=ranks)
    assert set(moe_job.launch(before=partial(in_bf16, 3), ranks=ranks).statuses) == {143}
    assert_same_run(moe_job.train(before=in_bf16, ranks=ranks), whole)
    loss, exact = whole.result()["val_loss"], moe_unbroken.result()["val_loss"]
    assert loss != exact and loss == pytest.approx(exact, rel=0.05)
    assert moe_job.evaluate(before=in_bf16, ranks=ranks)["val_loss"] == loss
    assert "a cab" in moe_job.reopen("sample", before=in_bf16, prompt="a cab").succeeded().stdout


def test_updates_too_small_for_bf16_are_kept(monkeypatch):
    monkeypatch.setattr(moe, "matmul_fp32", product)
    (world := cpu_world()).dtype = torch.bfloat16
    before = (trainer := new_trainer(world)).state()
    take_step(trainer, muon_lr=1e-5, adamw_lr=1e-5)
    for name, x in trainer.state().items():
        assert x.dtype == torch.float32, name
        assert not name.startswith("weights.") or (x != before[name]).float().mean() > 0.9, name
