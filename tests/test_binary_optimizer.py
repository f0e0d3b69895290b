"""The training step against the plain model, with Muon written plainly and PyTorch's AdamW."""

import pytest
import torch
from binary_reference import loss_and_gradients, norm
from binary_runs import STREAM, parsed, scrambled_trainer, take_step, token_losses
from medium_runs import distance, of_kind
from runs import assert_identical, cpu_world

import train_gpt_binary as binary

MATRICES = {"qkv", "o", "up", "down", "in_proj", "out_proj", "rank_proj", "refiner", "mtp", "prototypes"}
MATRICES |= {"o_features", "prototypes_features"}
# No two rates are the same, so a tensor with the wrong one shows.
RATES = {"matrix_lr": 0.04, "adam_lr": 0.003, "tied_embed_lr": 0.02, "embed_lr": 0.1, "head_lr": 0.008}
RATES |= {"corr_weight_lr": 0.05, "scalar_lr": 0.013}


def orthogonalised(x, rounds):
    u, s, vh = torch.linalg.svd(x / x.norm(), full_matrices=False)
    for _ in range(rounds):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return u * s @ vh


class Plain:
    """One tensor and its optimizer."""

    def __init__(self, cfg, name, weights):
        table = cfg.tied_embed_lr if cfg.tie_embeddings else cfg.embed_lr
        rates = {"embedding": table, "bigram": table, "head": cfg.head_lr, "correction": cfg.corr_weight_lr}
        self.lr, decay = (cfg.adam_lr, cfg.adam_wd) if name in MATRICES else (rates.get(name, cfg.scalar_lr), 0)
        self.cfg, self.weights, self.velocity = cfg, weights.double(), 0
        self.adam = torch.optim.AdamW([self.weights], self.lr, (cfg.beta1, cfg.beta2), cfg.adam_eps, decay)
        self.step = self.muon_step if name in MATRICES and cfg.matrix_optimizer == "muon" else self.adam_step

    def adam_step(self, gradient, lr_scale, momentum):
        self.weights.grad, self.adam.param_groups[0]["lr"] = gradient, self.lr * lr_scale
        self.adam.step()

    def muon_step(self, gradient, lr_scale, momentum):
        self.velocity, lr = momentum * self.velocity + gradient, self.cfg.matrix_lr * lr_scale
        for matrix, direction in zip(self.weights, gradient + momentum * self.velocity, strict=True):
            factor = max(1, matrix.shape[0] / matrix.shape[1]) ** 0.5
            matrix *= 1 - lr * self.cfg.muon_wd
            matrix -= lr * factor * orthogonalised(norm(direction), self.cfg.muon_backend_steps)


@pytest.mark.parametrize(
    "option",
    [
        "",
        "MUON_WD=0.5 MUON_BACKEND_STEPS=5 BETA1=0.6 BETA2=0.7 ADAM_EPS=1e-3 TIE_EMBEDDINGS=0 BIGRAM_HASH=1",
        "MATRIX_OPTIMIZER=adamw ADAM_WD=2 GRAD_CLIP_NORM=0.01 ADAM_EPS=1e-4",
        "GRAD_CLIP_NORM=0.01 TIE_EMBEDDINGS=2 EMBED_RANK=6 BIGRAM_HASH=1 REFINER=1 MTP_HEADS=2 DIFF_ATTN=1",
        "GRAD_CLIP_NORM=1000 ATTN_PROJ_TYPE=tversky LOGIT_HEAD_TYPE=tversky TVERSKY_FEATURE_POOLS=2",
    ],
)
def test_three_steps_equal_the_plain_ones(option):
    trainer = scrambled_trainer(**RATES | parsed(option), batch_rows=2)
    cfg, start = trainer.run.cfg, of_kind(trainer.state(), "weights")
    plain = {name: Plain(cfg, name, weights) for name, weights in start.items()}
    for step, (lr_scale, momentum) in enumerate([(1.0, 0.85), (0.7, 0.9), (0.4, 0.95)]):
        loss, gradients = loss_and_gradients(trainer.model, STREAM[34 * step :][:34].reshape(2, 17))
        size = torch.cat([gradient.flatten() for gradient in gradients.values()]).norm().item()
        reported = take_step(trainer, tokens=32, lr_scale=lr_scale, momentum=momentum)
        assert reported == pytest.approx([loss, size], rel=1e-4) and 0.01 < size < 1000
        for name, optimizer in plain.items():
            optimizer.step(gradients[name] * min(1, (cfg.grad_clip_norm or size) / size), lr_scale, momentum)
    end = of_kind(trainer.state(), "weights")
    distances = {name: distance(end[name] - start[name], plain[name].weights - start[name]) for name in start}
    assert all(value < 1e-3 for value in distances.values()), distances


def test_each_tensor_has_one_optimizer_and_keeps_no_gradient():
    trainer = scrambled_trainer(refiner=True, mtp_heads=1, bigram_hash=True, tie_embeddings=2, untie_at_fraction=0.5)
    state, parameters = trainer.state(), dict(trainer.model.w.items())
    assert len(parameters) == len(list(trainer.model.parameters()))
    assert of_kind(state, "momentum").keys() == parameters.keys() & MATRICES
    assert {name.split(".")[2] for name in state if name.startswith("mean.")} == parameters.keys() - MATRICES
    for untied in (False, True):
        take_step(trainer, untied=untied)
        assert not [name for name, x in parameters.items() if x.grad.any()]


def test_updates_below_bf16s_precision_add_up(monkeypatch):
    monkeypatch.setattr(binary, "matmul_fp32", lambda a, b: a.float() @ b.float())  # only a GPU has this product
    world = cpu_world()
    world.dtype = torch.bfloat16
    options = parsed("BIGRAM_HASH=1 TIE_EMBEDDINGS=2 MLP_GROUPS=2 ATTN_PROJ_TYPE=tversky EMA=1")
    trainer = scrambled_trainer(world, **options)
    before = trainer.state()
    take_step(trainer, lr_scale=1e-3, averaging=True)
    after = trainer.state()
    assert {x.dtype for name, x in after.items() if name != "counts"} == {torch.float32}
    for name, weights in of_kind(after, "weights").items():
        assert (weights != before[f"weights.{name}"]).float().mean() > 0.8, name


def test_the_average_starts_as_the_weights_and_its_decay_rises():
    trainer, average = scrambled_trainer(ema=True, ema_decay=0.33), None
    take_step(trainer)
    for decay in (0, 3 / 12, 4 / 13, 0.33, 0.33):
        take_step(trainer, averaging=True)
        weights = of_kind(trainer.state(), "weights")
        average = {name: decay * (average or weights)[name] + (1 - decay) * x for name, x in weights.items()}
        torch.testing.assert_close(of_kind(trainer.state(), "average"), average, rtol=0, atol=1e-6)


@pytest.mark.parametrize("option", ["", "EMBED_DIM=0", "EMBED_RANK=6 TIE_EMBEDDINGS=2"])
def test_an_untied_head_starts_with_the_tied_ones_logits(option):
    trainer = scrambled_trainer(**parsed(option), untie_at_fraction=0.5, fp_storage="0")
    tied = token_losses(trainer.model, STREAM[None, :17])
    trainer.untie()
    change = token_losses(trainer.model, STREAM[None, :17]) - tied
    assert trainer.model.untied and change.abs().max() < 0.02 < 0.1 * tied.std()  # the product is rounded to bf16


def test_after_untying_the_head_learns_at_its_own_rate_and_what_it_replaces_rests():
    trainer = scrambled_trainer(untie_at_fraction=0.5, tie_embeddings=2, **RATES)
    for _ in range(2):
        take_step(trainer)
    trainer.untie()
    before = of_kind(trainer.state(), "weights")
    take_step(trainer, untied=True)
    moves = {name: (x - before[name]).abs() for name, x in of_kind(trainer.state(), "weights").items()}
    assert {name for name, move in moves.items() if not move.any()} == {"out_proj", "correction"}
    assert moves["head"].median().item() == pytest.approx(RATES["head_lr"], rel=1e-3)  # as Adam's first step does


def test_an_average_that_started_earlier_takes_in_the_untied_head():
    trainer = scrambled_trainer(untie_at_fraction=0.5, ema=True)
    take_step(trainer, averaging=True)
    take_step(trainer, averaging=True, untied=True, lr_scale=0.0)
    state = trainer.state()
    assert_identical(state["average.head"], state["weights.head"])
    assert state["average.head"].all()
