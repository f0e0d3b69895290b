"""Whole runs in the precision that a GPU has, so that no file or collective works only in fp32."""

import signal

import pytest
import torch
from runs import assert_identical, stop_in_step

import train_gpt_golf as golf
import train_gpt_medium as medium


def in_bf16():
    for script in (golf, medium):
        script.World.dtype = property(lambda _: torch.bfloat16, lambda *_: None)
        script.matmul_fp32 = lambda a, b: a.float() @ b.float()  # only a GPU has this product


def stopping_in_bf16():
    in_bf16()
    stop_in_step(medium.Training, 10, signal.SIGTERM)


@pytest.mark.parametrize("ranks", [None, 2])
def test_medium_saves_resumes_scores_and_samples(medium_job, ranks):
    options = {"ranks": ranks, "tail_averaging": True, "sampled_softmax": True, "mask_impossible": True}
    whole = type(medium_job)(medium_job.home / "whole", medium_job.data).train(before=in_bf16, **options)
    assert set(medium_job.launch(before=stopping_in_bf16, **options).statuses) == {143}
    assert medium_job.train(before=in_bf16, **options).resumed_at() == 10
    assert medium_job.state()["weights.bigram"].dtype == torch.bfloat16
    assert_identical(medium_job.state(), whole.state())
    assert medium_job.evaluate(before=in_bf16)["val_loss"] == pytest.approx(whole.result()["val_loss"])
    assert "a cab" in medium_job.reopen("sample", before=in_bf16, prompt="a cab").succeeded().stdout


def test_golf_on_two_ranks_stays_close_to_fp32(job, unbroken):
    loss, exact = job.train(ranks=2, before=in_bf16).result()["val_loss"], unbroken.result()["val_loss"]
    assert loss != exact and loss == pytest.approx(exact, rel=0.05)
