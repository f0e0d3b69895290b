"""The binary model in plain PyTorch and float64, one sequence at a time, written from its published mathematics."""

import torch
import torch.nn.functional as F


def norm(x):
    return x / (x.square().mean(-1, keepdim=True) + 2**-23).sqrt()


def rotate(cfg, x):
    """The record turns channel i with i + d/2. The script stores those two as neighbours."""
    d = x.shape[1]
    x = torch.cat([x[:, 0::2], x[:, 1::2]], 1)
    i = torch.arange(d // 2, dtype=torch.float64)
    frequency = cfg.rope_base ** (-2 * i / d)
    if cfg.rope_type == "yarn":
        frequency /= 1 + (cfg.yarn_max_len / cfg.train_seq_len - 1) * ((2 * i / d - 0.25) / 0.75).clamp(0, 1)
    turned = torch.complex(x[:, : d // 2], x[:, d // 2 :]) * torch.exp(-1j * torch.arange(len(x))[:, None] * frequency)
    return torch.cat([turned.real, turned.imag], 1)


def attend(cfg, q, k, v):
    scores = rotate(cfg, q) @ rotate(cfg, k).T / q.shape[1] ** 0.5
    return scores.masked_fill(torch.ones_like(scores).triu(1) > 0, -torch.inf).softmax(1) @ v


def tversky(cfg, w, name, number, x):
    def present(z):
        shapes = {"sigmoid": (5 * z).sigmoid(), "tanh": (1 + (5 * z).tanh()) / 2, "poly": (1.25 * z + 0.5).clamp(0, 1)}
        return shapes[cfg.tversky_membership]

    prototypes = w[name][number]
    if cfg.tversky_num_features:
        pooled = name == "o" and cfg.tversky_feature_pools
        features = w[f"{name}_features"][number * cfg.tversky_feature_pools // cfg.num_layers if pooled else number]
        a, b = x @ features.T, prototypes @ features.T
    else:
        a, b = x @ prototypes.T, F.cosine_similarity(prototypes[:, None], prototypes[None], dim=2)
    theta, (alpha, beta) = w[f"{name}_common"][number].abs(), w[f"{name}_distinct"][number].abs()
    of_a, of_b = a * present(a), b * present(b)
    return theta * of_a @ of_b.T - alpha * of_a @ (1 - present(b)).T - beta * (1 - present(a)) @ of_b.T


def attention(cfg, w, layer, x):
    heads, kv_heads, size = cfg.num_heads, cfg.num_kv_heads, cfg.model_dim // cfg.num_heads
    columns, outputs = (x @ w["qkv"][layer].T).split(size, 1), []
    for head in range(heads):
        group, half = head // (heads // kv_heads), size // 2
        q = w["q_gain"][layer, head] * norm(columns[head])
        k, v = norm(columns[heads + group]), columns[heads + kv_heads + group]
        if cfg.diff_attn:
            y1, y2 = attend(cfg, q[:, :half], k[:, :half], v), attend(cfg, q[:, half:], k[:, half:], v)
            share = w["diff_share"][layer, head]
            outputs += [(y1 - share * y2)[:, :half], (y1 + share * y2)[:, half:]]
        else:
            outputs.append(attend(cfg, q, k, v))
    y = torch.cat(outputs, 1)
    return tversky(cfg, w, "o", layer, y) if cfg.attn_proj_type == "tversky" else norm(y) @ w["o"][layer].T


def mlp(cfg, w, layer, x):
    up, down = (torch.block_diag(*w[name][layer].chunk(cfg.mlp_groups or 1)) for name in ("up", "down"))
    z = x @ up.T
    if cfg.activation == "swiglu":
        gate, value = z.chunk(2, 1)
        return norm(gate * gate.sigmoid() * value) @ down.T
    positive, negative = {"relu": (z, 0), "leaky_relu": (z, 0.01 * z), "relu2": (z * z, 0)}[cfg.activation]
    return norm(torch.where(z > 0, positive, negative)) @ down.T


def block(cfg, w, layer, x, x0):
    x = w["keep"][layer] * x + w["reread"][layer] * x0
    x = x + w["attn_scale"][layer] * attention(cfg, w, layer, norm(x))
    x = x + w["mlp_scale"][layer] * mlp(cfg, w, layer, norm(x))
    if cfg.smear:
        earlier = x.new_ones(len(x), len(x)).tril()
        x = x + w["smear"][layer].tanh() * (earlier / earlier.sum(1, keepdim=True) @ x - x)
    return x


def embedding(cfg, w):
    return w["embedding"] @ w["rank_proj"][0].T if cfg.embed_rank else w["embedding"]


def projected(cfg):
    return cfg.embed_dim not in (0, cfg.model_dim)


def hidden(cfg, w, ids):
    x = embedding(cfg, w)[ids]
    if cfg.bigram_hash:
        x = x + w["bigram"][[0, *ids[:-1].tolist()]]
    x = x0 = norm(x @ w["in_proj"][0].T if projected(cfg) else x)
    pushed, half = [], cfg.num_layers // 2
    for layer in range(cfg.num_layers):
        if half <= layer < 2 * half:
            x = x + w["skip"][layer - half] * pushed.pop()
        for _ in range(cfg.training_depth_recurrence or 1):
            x = block(cfg, w, layer, x, x0)
        if layer < half:
            pushed.append(x)
    x = norm(x)
    if cfg.refiner:
        taps = w["refiner"][0].view(cfg.model_dim, cfg.model_dim, cfg.refiner_kernel).flip(2).unbind(2)
        convolved = sum(F.pad(x, (0, 0, back, 0))[: len(x)] @ tap.T for back, tap in enumerate(taps))
        x = x + w["refiner_gate"].tanh() * norm(convolved)
    return x


def logits(cfg, w, x, untied=False):
    if cfg.logit_head_type == "tversky":
        z = tversky(cfg, w, "prototypes", 0, x)
    elif untied or cfg.tie_embeddings == 0:
        z = x @ w["head"].T
    else:
        table = embedding(cfg, w) + (w["correction"] if cfg.tie_embeddings == 2 else 0)
        z = (x @ w["out_proj"][0].T if projected(cfg) else x) @ table.T
    u = (z + w["bias"]) / cfg.logit_softcap
    if cfg.softcap_type == "tanh":
        return cfg.logit_softcap * u.tanh()
    u = u.clamp(-2, 2)
    return cfg.logit_softcap * (u - u**3 / 3 + u**5 / 15).clamp(-1, 1)


def objective(cfg, w, sequences, untied=False):
    """The mean cross-entropy of [count, length + 1] tokens, and the loss that training follows."""
    tokens = torch.tensor(sequences.tolist())
    x = torch.stack([hidden(cfg, w, ids[:-1]) for ids in tokens])
    z = logits(cfg, w, x.flatten(0, 1), untied)
    entropy = F.cross_entropy(z, tokens[:, 1:].flatten())
    total = entropy + 1e-4 * z.logsumexp(1).square().mean()
    for k in range(cfg.mtp_heads):  # from token t, head k predicts token t + k + 2
        later = F.cross_entropy((x[:, : -k - 1] @ w["mtp"][k].T).flatten(0, 1), tokens[:, k + 2 :].flatten())
        total = total + 0.1 * later / cfg.mtp_heads
    return entropy, total


def in_float64(model):
    return {name: x.detach().double().requires_grad_() for name, x in model.w.items()}


def loss_and_gradients(model, sequences):
    """At the script's rounded weights. A tensor that the loss does not depend on is left out."""
    weights = in_float64(model)
    entropy, total = objective(model.cfg, weights, sequences, model.untied)
    total.backward()
    return entropy.item(), {name: x.grad for name, x in weights.items() if x.grad is not None}
