"""The model against a plain one in float64, which follows the published mathematics and takes the files' weights."""

import pytest
import torch
from moe_runs import assert_close_by_size, named_gradients, packed, random_rows, scrambled_trainer

import train_moe as moe

TIERS = "nano", "midi", "macro"


def normalise(x, scale):
    return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * scale


def rotate(x, theta):
    """Each head of [length, heads, size] as complex numbers, pairing i with i + size / 2."""
    length, half = len(x), x.shape[2] // 2
    angles = torch.outer(torch.arange(length).double(), theta ** (-torch.arange(half).double() / half))
    turned = torch.complex(x[..., :half], x[..., half:]) * torch.exp(1j * angles)[:, None]
    return torch.cat([turned.real, turned.imag], 2)


def attention(cfg, w, x, window):
    size, back = cfg.d_model // cfg.n_heads, torch.arange(len(x))[:, None] - torch.arange(len(x))
    q, k, v = ((x @ w[f"attn.{name}.weight"].T).view(len(x), -1, size) for name in "qkv")
    q = rotate(normalise(q, w["attn.q_norm.scale"]), cfg.rope_theta)
    k = rotate(normalise(k, w["attn.k_norm.scale"]), cfg.rope_theta)
    heads = []
    for head in range(cfg.n_heads):
        shared = head // (cfg.n_heads // cfg.n_kv_heads)
        scores = (q[:, head] @ k[:, shared].T / size**0.5).where((back >= 0) & (back < window), -torch.inf)
        heads.append(scores.softmax(1) @ v[:, shared])
    return torch.cat(heads, 1) @ w["attn.o.weight"].T


def mixture(cfg, w, x, noise, boost):
    """The output, the balance loss and the z-loss. Every expert runs on every token, mostly with a gate of 0."""
    routers = {name: w[f"ffn.{name}_router.weight"] for name in ("tier", *TIERS)}
    noises = noise.split([len(router) for router in routers.values()], 1)
    logits = {name: x @ router.T + part for (name, router), part in zip(routers.items(), noises, strict=True)}
    shares = (logits["tier"].softmax(1) + torch.tensor([0, 0, boost])).clamp(max=1)
    y = balance = z = 0
    for tier, share in zip(TIERS, (shares / shares.sum(1, keepdim=True)).T, strict=True):
        p, k = logits[tier].softmax(1), getattr(cfg, f"{tier}_top_k")
        chosen = p >= p.topk(k).values[:, -1:]
        total = (p * chosen).sum(1, keepdim=True)
        gates = p * chosen / (total if k > 1 else total.detach())
        gate, up = torch.einsum("td,ehd->teh", x, w[f"ffn.{tier}_tier.W_gate_up"]).chunk(2, 2)
        outputs = torch.einsum("teh,edh->ted", gate * gate.sigmoid() * up, w[f"ffn.{tier}_tier.W_down"])
        y = y + share[:, None] * (gates[..., None] * outputs).sum(1)
        balance = balance + getattr(cfg, f"{tier}_cost_weight") * chosen.double().mean(0) @ p.mean(0)
        z = z + logits[tier].exp().sum(1).log().square().mean() / 3
    return y, balance * sum(len(routers[tier]) for tier in TIERS) / 3, z


def row_losses(cfg, weights, row, noise, boost):
    """Each target's cross-entropy, and the layers' mean balance loss and z-loss."""
    x, auxiliary = weights["embed.weight"][row[: cfg.max_len]], []
    for number in range(cfg.n_layers):
        w = {name.removeprefix(f"layers.{number}."): tensor for name, tensor in weights.items()}
        window = cfg.local_window_size if number % 2 == 0 else len(x)
        x = x + attention(cfg, w, normalise(x, w["attn_norm.scale"]), window)
        y, *losses = mixture(cfg, w, normalise(x, w["ffn_norm.scale"]), noise[number].double(), boost)
        x = x + y
        auxiliary.append(torch.stack(losses))
    logits = normalise(x, weights["norm.scale"]) @ weights["embed.weight"].T
    return -logits.log_softmax(1)[range(len(row) - 1), row[1:]], *torch.stack(auxiliary).mean(0)


@pytest.mark.parametrize(
    "changes, length, deviation, boost",
    [
        ({}, 17, 0, 0),
        ({}, 16, 0.5, 0.3),  # as the rows of an array, whose last token has no target
        ({"n_layers": 5, "n_kv_heads": 1, "rope_theta": 50.0, "local_window_size": 2}, 17, 0.1, 0.1),
        ({"nano_top_k": 1, "midi_top_k": 6, "macro_top_k": 2, "n_kv_heads": 4, "local_window_size": 99}, 17, 0, 0),
        ({"balance_coeff": 1.0, "zloss_coeff": 0.5, "midi_cost_weight": 7.0}, 17, 0.5, 0.3),
    ],
    ids=str,
)
def test_losses_and_gradients(changes, length, deviation, boost):
    trainer, rows = scrambled_trainer(**changes, batch_rows=3), random_rows(3, length)
    cfg, model = trainer.run.cfg, trainer.model
    weights = {name: x.double().requires_grad_() for name, x in moe.copy_weights(model).items()}
    noise = deviation * torch.randn(cfg.n_layers, 3, 16, model.w["routers"].shape[1])
    each = [row_losses(cfg, weights, torch.from_numpy(row), noise[:, i], boost) for i, row in enumerate(rows)]
    loss, balance, z = (torch.stack(parts).mean() for parts in zip(*each, strict=True))
    aux = cfg.balance_coeff * balance + cfg.zloss_coeff * z
    (loss + aux).backward()

    model.boost.fill_(boost)
    summary = model(packed(rows), noise.flatten(1, 2))[1]
    trainer.accumulate(packed(rows), noise.flatten(1, 2), 3 * (length - 1), final=True)
    found = [*trainer.flat[-2:].tolist(), summary.balance.mean().item() / 3, summary.z.mean().item() / 3]
    assert found == pytest.approx([x.item() for x in (loss, aux, balance, z)], rel=1e-5)
    assert_close_by_size(
        {name: x.double() for name, x in named_gradients(trainer).items()},
        {name: x.grad for name, x in weights.items()},
    )


def test_a_finished_runs_score_is_that_of_its_model_file(moe_unbroken):
    (weights, facts), cfg = moe_unbroken.stored(), moe.Settings(**moe_unbroken.settings)
    weights, calm = {name: x.double() for name, x in weights.items()}, torch.zeros(2, 16, 16)
    tokens = torch.tensor(moe.read_shard(moe_unbroken.data / "fineweb_val_000000.bin").tolist())
    rows = [tokens[first : first + 17] for first in range(0, len(tokens) - 1, 16)]
    losses = torch.cat([row_losses(cfg, weights, row, calm[:, : len(row)], facts["boost"])[0] for row in rows])
    assert facts["boost"] > 0.1 and moe_unbroken.result()["val_tokens"] == len(losses) == len(tokens) - 1
    assert moe_unbroken.result()["val_loss"] == pytest.approx(losses.mean().item(), rel=1e-6)
