"""The 16-layer recipe as published, one row and one matrix at a time, in float64. It imports nothing of the script."""

import math

import torch
import torch.nn.functional as F

LONG_LAYERS = 0, 4, 11, 15
SKIPS = {9: (0, 6), 10: (1, 4), 11: (2, 2)}  # layer: which gate, and which layer's output
VALUE_TABLES = {0: 0, 1: 1, 2: 2, 3: 3, 4: 4, 11: 0, 12: 1, 13: 2, 14: 3, 15: 4}
FIRST_MIXER_STARTS = {8: 1.05, 9: 1, 11: 0.05, 12: 1.05, 13: 1}
POLAR_A = (8.156554524902461, 4.042929935166739, 3.8916678022926607, 3.285753657755655, 2.3465413258596377)
POLAR_B = (-22.48329292557795, -2.808917465908714, -2.772484153217685, -2.3681294933425376, -1.7097828382687081)
POLAR_C = (15.878769915207462, 0.5000178451051316, 0.5060648178503393, 0.46449024233003106, 0.42323551169305323)
POLAR_EXPRESS = list(zip(POLAR_A, POLAR_B, POLAR_C, strict=True))
ADAM = {  # factors on the rate and the decay, and the betas
    **dict.fromkeys(["head", "embedding"], (1, 150, 0.8, 0.95)),
    **dict.fromkeys(["second", "value0", "value1", "value2", "value3", "value4"], (75, 5, 0.8, 0.95)),
    **dict.fromkeys(["attention_gate", "value_gate"], (0.1, 1, 0.9, 0.99)),
    **dict.fromkeys(["smear_gate", "skip_gate"], (0.01, 0, 0.9, 0.99)),
    **dict.fromkeys(["embed_mix", "carry", "qkv_scale", "o_scale", "smear_gain", "skip_gain"], (5, 0, 0.9, 0.99)),
    **dict.fromkeys(["mixer_in", "mixer_out"], (0.25, 1, 0.9, 0.99)),
    "mixer_bias": (0.25, 0, 0.9, 0.99),
    "bigram": (75, 5, 0.75, 0.95),
    "bigram_mix": (1, 0, 0.9, 0.95),
}
MUON = {"attention": (1, 1, 1, 1), "mlp": (2, 4)}  # factors on the rate of Q, K, V, O and of up, down


def norm(x):
    return x / (x.square().mean(-1, keepdim=True) + torch.finfo(torch.float32).eps).sqrt()


def rotate(x, frequencies):
    """By the position in the row, of [T, heads, size]."""
    m, n = x.chunk(2, -1)
    angles = torch.arange(len(x))[:, None, None] * torch.cat([frequencies, 0 * frequencies])
    return torch.cat([m * angles.cos() + n * angles.sin(), n * angles.cos() - m * angles.sin()], -1)


def mixer(w, number, x):
    """A [T, 1] column for each output."""
    outputs = F.gelu(x @ w["mixer_in"][number].T) @ w["mixer_out"][number].T + w["mixer_bias"][number].T
    return (0.2 / math.sqrt(3) * outputs).split(1, 1)


def logits(w, tokens, bos, heads, short, long, scale, frequencies):
    """`w` has the weights by name, with the matrices in the order of their layers."""
    count, width = len(tokens), w["head"].shape[1]
    squares, wide = w["attention"].reshape(16, 4, width, width), w["mlp"].reshape(16, 2, -1, width)
    frequencies, place = torch.as_tensor(frequencies).double(), torch.arange(count)
    segment, gap = (tokens == bos).cumsum(0), place[:, None] - place

    e = w["embedding"][tokens]
    smear = w["smear_gain"] * torch.sigmoid(e[1:, :16] @ w["smear_gate"])
    x = x0 = norm(torch.cat([e[:1], e[1:] + smear[:, None] * e[:-1]]))
    z0, last_row = norm(w["second"][tokens]), len(w["bigram"]) - 1
    hashes = [((36313 * int(tokens[t])) ^ (27191 * int(tokens[t - 1]))) % last_row for t in range(1, count)]
    bigram, h = w["bigram"][[last_row, *hashes]], []

    for i in range(16):
        if i in SKIPS:
            j, source = SKIPS[i]
            x = x + w["skip_gain"][j].sigmoid() * 2 * (x0[:, :16] @ w["skip_gate"][j]).sigmoid()[:, None] * h[source]
        if i < 15:
            a, b = w["embed_mix"][i]
            x = w["carry"][i] * x + a * x0 + b * z0 + w["bigram_mix"][i] * bigram
        else:
            c = [column + FIRST_MIXER_STARTS.get(n, 0) for n, column in enumerate(mixer(w, 0, h[14]))]
            x = (1 + c[0]) * h[14] + c[1] * x0 + c[2] * h[11]
        u = norm(h[11] if i >= 12 else x)
        q, k, v = ((u @ (w["qkv_scale"][i] * matrix).T).view(count, heads, -1) for matrix in squares[i, :3])
        q, k = rotate(norm(q), frequencies), rotate(norm(k), frequencies)
        if i in LONG_LAYERS:
            own, earlier = k.chunk(4, -1), torch.cat([k[:1], k[:-1]]).chunk(4, -1)
            k = torch.cat([own[0], earlier[1], own[2], earlier[3]], -1)
        if i == 15:
            v = v + 1.15 * (c[3] * h[14] + c[4] * x0 + c[5] * h[11]).view_as(v)
            gates = torch.cat([2 + c[6]] * (heads // 2) + [2 + c[7]] * (heads // 2), 1)
        else:
            gates = 2 * torch.sigmoid(u[:, :16] @ w["value_gate"][i].T)
        if i in VALUE_TABLES:
            v = v + gates[:, :, None] * w[f"value{VALUE_TABLES[i]}"][tokens].view_as(v)
        seen = (segment[:, None] == segment) & (gap >= 0) & (gap <= (long if i in LONG_LAYERS else short))
        odds = (scale * torch.einsum("thc,shc->hts", q, k)).masked_fill(~seen, -math.inf).softmax(-1)
        y = torch.einsum("hts,shc->thc", odds, v) * torch.sigmoid(u[:, :16] @ w["attention_gate"][i].T)[:, :, None]
        attended = y.flatten(1) @ (w["o_scale"][i] * squares[i, 3]).T
        x = x + attended if i < 15 else c[8] * x + c[9] * attended + c[10] * x0 + c[11] * bigram
        mlp = (norm(x) @ wide[i, 0].T).relu().square() @ wide[i, 1]
        x = x + mlp if i < 15 else c[12] * x + c[13] * mlp
        h.append(x)

    d = mixer(w, 1, h[15])
    x = h[15] + d[0] * x0 + (d[1] - 0.5) * h[11] + d[2] * h[14] + d[3] * w["value0"][tokens] + d[4] * h[4]
    return 23 * torch.sigmoid((norm(x) @ w["head"].T + 5) / 7.5)


def row_loss(w, row, prediction_weights, *arguments):
    """The training loss of a row of T + 1 tokens, and the loss of each next token."""
    row = torch.tensor(row.tolist())
    z, targets = logits(w, row[:-1], *arguments), row[1:]
    terms = [F.cross_entropy(z[: len(z) - k], targets[k:], reduction="none") for k in range(len(prediction_weights))]
    return sum(weight * term.sum() for weight, term in zip(prediction_weights, terms, strict=True)), terms[0]


def normuon(weights, grad, momentum, variance, factor, lr_scale, mu):
    """One matrix's new weights, momentum and variance."""
    momentum = mu * momentum + (1 - mu) * grad
    x, tall = (1 - mu) * grad + mu * momentum, grad.shape[0] > grad.shape[1]
    x = x.T if tall else x
    x = x / (1.02 * x.norm() + 1e-6)
    for a, b, c in POLAR_EXPRESS:
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    x = x.T if tall else x
    variance = 0.95 * variance + 0.05 * x.square().mean(1, keepdim=True)
    y = x / variance.clamp(min=1e-10).sqrt()
    d, eta = y * x.norm() / y.norm().clamp(min=1e-10), 0.015 * lr_scale
    return weights - factor * eta * (d + 1.2 * eta * weights * (d * weights >= 0)), momentum, variance


def adam(name, weights, grad, m, v, n, lr_scale):
    """One tensor's new weights and moments, in its update number n."""
    lr_mult, wd_mult, beta1, beta2 = ADAM[name]
    m, v, eta = beta1 * m + (1 - beta1) * grad, beta2 * v + (1 - beta2) * grad**2, 0.004 * lr_mult * lr_scale
    d = eta * math.sqrt(1 - beta2**n) / (1 - beta1**n) * m / (v.sqrt() + 1e-8)
    return weights - d - 0.005 * wd_mult * eta**2 * weights * (d * weights > 0), m, v


def rows_of_steps(shards, bos, longest, count, lengths):
    """For each step's row length, its rows, by a walk from one document to the next."""
    split = []
    for shard in shards:
        split.append([])
        for token in shard.tolist():
            if token == bos:
                split[-1].append([])
            if split[-1]:
                split[-1][-1].append(token)
    shard = cursor = 0
    for length in lengths:
        rows = [[]]
        while len(rows) <= count:
            if cursor == len(split[shard]):
                shard, cursor, rows = (shard + 1) % len(shards), 0, [[]]
                continue
            rows[-1] += split[shard][cursor][: min(longest, length + 1 - len(rows[-1]))]
            cursor += 1
            if len(rows[-1]) == length + 1:
                rows.append([])
        yield rows[:-1]
