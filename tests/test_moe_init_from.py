"""Starting from a file of weights in the reference's layout."""

import os
from fractions import Fraction

import pytest
import safetensors.torch
import torch
from moe_runs import new_trainer
from runs import assert_identical

import train_moe as moe


@pytest.fixture
def weights(moe_unbroken):
    """As the reference saves them: in bf16, and with the tied head."""
    stored = {name: x.bfloat16() for name, x in moe_unbroken.stored()[0].items()}
    return stored | {"lm_head.weight": stored["embed.weight"].clone()}


@pytest.mark.parametrize("name, save", [("a.safetensors", safetensors.torch.save_file), ("a.model.pt", torch.save)])
def test_the_weights_arrive_in_the_model_and_the_masters(tmp_path, weights, name, save):
    save(weights, tmp_path / name)
    trainer = new_trainer(init_from=str(tmp_path / name))
    trainer.load(trainer.state())
    del weights["lm_head.weight"]
    assert_identical(moe.copy_weights(trainer.model), {name: x.float() for name, x in weights.items()})


def test_a_run_starts_from_another_runs_model_and_resumes_without_it(moe_job, moe_unbroken):
    (path := moe_job.home / "start.safetensors").write_bytes((moe_unbroken.folder / moe.MODEL_FILE).read_bytes())
    still = {"init_from": path, "muon_lr": 0, "muon_min_lr": 0, "adamw_lr": 0, "adamw_min_lr": 0}
    moe_job.stop(3, ranks=2, **still)
    path.unlink()
    assert_identical(moe_job.train(**still).stored()[0], moe_unbroken.stored()[0])


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"norm.scale": None}, "has no norm.scale"),
        ({"norm.scale": torch.ones(1)}, "has no norm.scale of the shape"),
        ({"layers.2.attn.q.weight": torch.ones(1)}, "has layers.2.attn.q.weight"),
        ({"norm.scale": torch.full((32,), torch.nan)}, "norm.scale in .* is not finite"),
        ({"norm.scale": Fraction(1, 3)}, "not a whole file of plain tensors"),
    ],
)
def test_other_contents_are_refused(tmp_path, weights, changes, words):
    torch.save({name: x for name, x in (weights | changes).items() if x is not None}, tmp_path / "a.pt")
    with pytest.raises(moe.UserError, match=words):
        new_trainer(init_from=str(tmp_path / "a.pt"))


@pytest.mark.parametrize("name, save", [("a.safetensors", safetensors.torch.save_file), ("a.model.pt", torch.save)])
def test_a_missing_or_cut_file_is_refused(tmp_path, weights, name, save):
    with pytest.raises(moe.UserError, match="no file at INIT_FROM"):
        new_trainer(init_from=str(tmp_path / name))
    save(weights, tmp_path / name)
    os.truncate(tmp_path / name, 50_000)
    with pytest.raises(moe.UserError, match=f"{name} is not a whole file"):
        new_trainer(init_from=str(tmp_path / name))
