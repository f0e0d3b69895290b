"""The binary model's sizes, initial values and precision, and what each token can see."""

import math

import numpy as np
import pytest
import torch
from binary_runs import MODEL_OPTIONS, STREAM, new_trainer, parsed, scrambled_model, small_run, token_losses
from medium_runs import of_kind
from runs import VOCAB_SIZE, assert_identical

import train_gpt_binary as binary

RECORDS = {"binary": binary.Settings(vocab_size=8192), "ternary": binary.Settings(vocab_size=8192, **binary.TERNARY)}


@pytest.mark.parametrize(
    "name, low_bit, others", [("binary", 97_320_960, 2_542_200), ("ternary", 64_880_640, 2_513_744)]
)
def test_the_models_have_the_records_sizes_and_no_unused_head(name, low_bit, others):
    parts = binary.parts_of(RECORDS[name], untied=False).values()
    assert sum(math.prod(part.size) for part in parts if part.storage == "low_bit") == low_bit
    assert sum(math.prod(part.size) for part in parts) == low_bit + others


@pytest.mark.parametrize("name, mega_flops", [("binary", 670), ("ternary", 451)])
def test_flops_equal_the_records(name, mega_flops):
    parts = binary.parts_of(RECORDS[name], False)
    with torch.device("meta"):
        model = binary.Model(RECORDS[name], binary.Ops(), torch.bfloat16, parts)
    projection = 6 * 768 * 254  # the records project each token's embedding, and the script only the table
    assert round((model.flops(1, 1024) + projection) / 1e6) == mega_flops


def initial(**changes):
    return of_kind(new_trainer(vocab_size=512, model_dim=128, embed_dim=64, **changes).state(), "weights")


def assert_normal(x, deviation):
    assert x.std().item() == pytest.approx(deviation, rel=0.02) and x.mean().abs() < 0.03 * deviation
    assert x.abs().max() > 3 * deviation


def assert_uniform(x, bound):
    assert (-x.min().item(), x.max().item(), 3**0.5 * x.std().item()) == pytest.approx([bound] * 3, rel=0.04)


@pytest.mark.parametrize("groups", [0, 4])
def test_initial_values(groups):
    weights = initial(mlp_groups=groups, bigram_hash=True, tie_embeddings=2, mtp_heads=1, diff_attn=True, refiner=True)
    constants = dict.fromkeys(["o", "down", "reread", "smear", "bias", "bigram", "correction", "mtp"], 0)
    constants |= dict.fromkeys(["keep", "skip", "attn_scale", "mlp_scale"], 1)
    constants |= {"q_gain": 2.25, "diff_share": 0.5, "refiner_gate": 0}
    assert weights.keys() - constants.keys() == {"embedding", "qkv", "up", "in_proj", "out_proj", "refiner"}
    assert {name: weights[name].unique().item() for name in constants} == constants
    for name, deviation in {"embedding": 0.005, "qkv": 0.02, "up": 0.02}.items():
        assert_normal(weights[name], deviation)
    for name, inputs in {"in_proj": 64, "out_proj": 128, "refiner": 3 * 128}.items():
        assert_uniform(weights[name], inputs**-0.5)


def test_initial_values_with_a_head_of_its_own():
    weights = initial(tie_embeddings=0)
    assert_normal(weights["embedding"], 1)
    assert not weights["head"].any() and "out_proj" not in weights


def test_initial_values_follow_their_settings():
    weights = initial(tied_embed_init_std=0.1, qk_gain_init=1.5)
    assert_normal(weights["embedding"], 0.1)
    assert weights["q_gain"].unique() == 1.5


def test_initial_values_of_tversky_projections():
    weights = initial(attn_proj_type="tversky", logit_head_type="tversky", tversky_feature_pools=2)
    for name in ("o", "prototypes"):
        assert_uniform(weights[name], 0.02)
        assert_uniform(weights[f"{name}_features"], 0.02)
        assert (weights[f"{name}_common"].unique(), weights[f"{name}_distinct"].unique()) == (1, 0.5)
    assert weights["o_features"].shape == (2, 16, 128) and not weights.keys() & {"head", "out_proj"}


def test_the_seed_alone_decides_the_initial_weights():
    first, same, other = (initial(seed=seed) for seed in (1, 1, 2))
    assert_identical(first, same)
    assert not any(torch.equal(first[name], other[name]) for name in ("embedding", "qkv", "up", "in_proj"))


@pytest.mark.parametrize("option", ["", *MODEL_OPTIONS])
def test_a_token_reaches_only_later_tokens_of_its_sequence(option):
    (_, model), sequences = scrambled_model(**parsed(option)), STREAM[:51].reshape(3, 17)
    changed = sequences.copy()
    changed[1, [9, 15]] = (changed[1, [9, 15]] + 1) % VOCAB_SIZE
    moved = token_losses(model, sequences) != token_losses(model, changed)
    assert moved.nonzero().tolist() == [[1, place] for place in range(8, 16)]  # token 9 is the target at place 8


def test_a_bos_does_not_end_attention():
    (_, model), sequences = scrambled_model(smear=False), np.array([[5, 1, 7, 8], [6, 1, 7, 8]])
    first, second = token_losses(model, sequences)
    assert (first != second).all()


def test_a_bf16_model_has_exact_rotations_from_the_start():
    with torch.device("cpu"):
        turns = binary.Model(RECORDS["binary"], binary.Ops(), torch.bfloat16, {}).turns
    frequencies = [5000 ** (-i / 48) / (1 + min(max((i / 48 - 0.25) / 0.75, 0), 1)) for i in range(48)]
    expected = [[turn(t * f) for f in frequencies for turn in (math.cos, math.sin)] for t in (257, 1023)]
    torch.testing.assert_close(turns[[257, 1023]], torch.tensor(expected), rtol=0, atol=1e-6)


def test_the_running_mean_of_a_bf16_stream_counts_past_256():
    stream, only_the_mean = torch.full((1024, 8), 1.5, dtype=torch.bfloat16), torch.tensor([[0.0] * 8, [1.0] * 8])
    assert_identical(binary.mix_twin(1024, stream, only_the_mean)[0], stream)


@pytest.mark.parametrize("differential", [False, True])
def test_attention_depends_only_on_distances(differential):
    cfg = small_run(diff_attn=differential).cfg
    turns, batch = binary.rotation_table(cfg, 60), binary.pack(STREAM[None, :17], torch.device("cpu"))
    qkv, gains, shares = torch.randn(16, 8, 8), torch.full([4], 2.0), torch.rand(4) if differential else None
    start, later, sparse = (binary.heads_twin(qkv, gains, x, batch, shares) for x in (turns, turns[40:], turns[::2]))
    torch.testing.assert_close(later, start)
    assert (sparse - start).abs().max() > 0.1
