"""The record's forward pass, written plainly in float64, and the model against it.

Other tests use it as their oracle, so it shares no code with the script and has the record's layer orders as literals.
"""

import math

import numpy as np
import pytest
import torch
from golf_runs import packed, scramble, small_run
from runs import BOS, documents

# The record's architecture, but narrow.
NARROW = {"num_layers": 11, "num_loops": 2, "loop_start": 3, "loop_end": 5, "parallel_start_layer": 8}
NARROW |= {"model_dim": 64, "num_heads": 4, "num_kv_heads": 2, "rope_dims": 8, "mlp_mult": 1.5, "qk_gain_init": 2.0}
ORDERS = {
    False: ([0, 1, 2, 3, 4], [5, 6, 7, 8, 9, 10]),
    True: ([0, 1, 2, 3, 4, 5, 3, 4], [5, 3, 4, 5, 6, 7, 8, 9, 10]),
}


def in_float64(model):
    return {name: x.detach().double().requires_grad_() for name, x in model.named_parameters()}


def norm(x):
    return x / (x.square().mean(-1, keepdim=True) + torch.finfo(torch.float32).eps).sqrt()


def visible(inputs, longest, at_documents):
    """[query, key]: whether the key is in the query's segment and not after it."""
    starts = [0]
    for t in range(1, len(inputs)):
        starts.append(t if (at_documents and inputs[t] == BOS) or t - starts[-1] == longest else starts[-1])
    index = torch.arange(len(inputs))
    return (index <= index[:, None]) & (index >= torch.tensor(starts)[:, None])


def rotated(z, cfg):
    """The record pairs channel i with i + half, and counts positions along the whole row."""
    turned = cfg.rope_dims or z.shape[-1]
    half = turned // 2
    z = z[..., [*range(0, turned, 2), *range(1, turned, 2), *range(turned, z.shape[-1])]]  # from the script's order
    frequencies = torch.tensor([cfg.rope_base ** (-i / half) for i in range(half)]).bfloat16().double()
    angle = torch.arange(len(z))[:, None, None] * frequencies
    a, b = z[..., :half], z[..., half:turned]
    return torch.cat([a * angle.cos() + b * angle.sin(), b * angle.cos() - a * angle.sin(), z[..., turned:]], -1)


def reference_losses(cfg, w, row, longest, looped=True, at_documents=True, lora=None, seen=None):
    """Each target's loss. `lora(site, visit, x)` is added at each adapted site; `seen` gets each matrix's input."""
    row = torch.from_numpy(row.astype(np.int64))
    inputs, size, window = row[:-1], cfg.model_dim // cfg.num_heads, cfg.gate_window
    mask, seen = visible(inputs, longest, at_documents), [] if seen is None else seen
    lora = lora or (lambda site, visit, x: 0)

    def times(name, layer, x):
        seen.append((name, layer, x))
        return x @ w[name][layer].T

    def attention(n, layer, visit):
        q, k, v = ((times(name, layer, n) + lora(name, visit, n)).view(len(n), -1, size) for name in "qkv")
        q, k, heads = rotated(norm(q), cfg), rotated(norm(k), cfg), []
        for head in range(cfg.num_heads):
            shared = head // (cfg.num_heads // cfg.num_kv_heads)
            scores = w["q_gain"][layer, head] * q[:, head] @ k[:, shared].T / math.sqrt(size)
            y = scores.masked_fill(~mask, -math.inf).softmax(1) @ v[:, shared]
            if layer >= 11 - cfg.xsa_last_n:
                own = v[:, shared] / v[:, shared].norm(dim=1, keepdim=True)
                y = y - (y * own).sum(1, keepdim=True) * own
            if cfg.sparse_attn_gate_enabled:
                y = y * torch.sigmoid(cfg.sparse_attn_gate_scale * n[:, :window] @ w["head_gate"][layer, head])[:, None]
            heads.append(y)
        return w["attn_scale"][layer] * (times("o", layer, torch.cat(heads, 1)) + lora("o", visit, n))

    def mlp(n, layer, visit):
        hidden = times("up", layer, n)
        hidden = torch.where(hidden > 0, hidden, hidden / 2) ** 2
        return w["mlp_scale"][layer] * (times("down", layer, hidden) + lora("mlp", visit, n))

    e = w["embedding"][inputs]
    if cfg.smear_gate_enabled:
        share = w["smear_gain"] * torch.sigmoid(e[1:, :window] @ w["smear_vector"]) * (inputs[1:] != BOS)
        e = torch.cat([e[:1], e[1:] + share[:, None] * e[:-1]])
    x = x0 = norm(e)
    (encoder, decoder), stack, second = ORDERS[looped], [], None
    for visit, layer in enumerate(encoder + decoder):
        f, j = 1 / math.sqrt(layer + 1), visit - len(encoder)
        if layer == cfg.parallel_start_layer > 0:
            second = x
        if j >= 0 and stack:
            gate = torch.sigmoid(w["skip_gate"][j])
            x = gate * x + (1 - gate) * w["skip_weight"][j] * stack.pop()
        z = w["keep"][layer] * x + w["reread"][layer] * x0
        a = attention(f * norm(z), layer, visit)
        if second is None:
            x = z + a + mlp(f * norm(z + a), layer, visit)
        else:
            b, carry, mix = mlp(f * norm(second), layer, visit), w["lane_carry"][layer], w["lane_mix"][layer]
            x = carry[0] * x + mix[0, 0] * a + mix[1, 0] * b
            second = carry[1] * second + mix[0, 1] * a + mix[1, 1] * b
        if j < 0:
            stack.append(x)
    n = norm(x if second is None else (x + second) / 2)
    seen.append(("embedding", 0, n))
    logits = cfg.logit_softcap * torch.tanh((n @ w["embedding"].T + lora("head", 0, n)) / cfg.logit_softcap)
    return -logits.log_softmax(1)[torch.arange(len(inputs)), row[1:]]


def distance(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


VARIANTS = {
    "record": {},
    "no gates": {"smear_gate_enabled": False, "sparse_attn_gate_enabled": False},
    "one lane, late XSA": {"parallel_start_layer": 0, "xsa_last_n": 4},
    "all channels turn": {"rope_dims": 0, "rope_base": 500.0},
    "one key head, tight cap": {"num_kv_heads": 1, "logit_softcap": 3.0, "gate_window": 5},
}


@pytest.mark.parametrize("variant, looped", [("record", False), *((variant, True) for variant in VARIANTS)])
def test_losses_and_gradients_equal_the_reference(variant, looped):
    run = small_run(**NARROW | VARIANTS[variant])
    model, row = scramble(run.new_model()), documents(9, 37, 1, 2, 16, 6)[3:]  # starts inside a document
    model.looped, weights = looped, in_float64(model)
    total, losses = model.loss(packed(row, 16))
    expected = reference_losses(run.cfg, weights, row, 16, looped)
    torch.testing.assert_close(losses.double(), expected, rtol=0, atol=1e-4)

    total.backward()
    expected.sum().backward()
    for name, x in model.named_parameters():
        if weights[name].grad is None:
            assert variant != "record" and (x.grad is None or not x.grad.any()), name
        else:
            assert distance(x.grad, weights[name].grad) < 1e-4, name
