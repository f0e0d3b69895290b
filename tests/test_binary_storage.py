"""The quantiser against plain versions, and which tensor is stored in which way."""

import math

import pytest
import torch
from binary_runs import SCRIPT, new_trainer, parsed, scrambled_trainer, take_step
from runs import assert_identical, cpu_world

import train_gpt_binary as binary


def rounded(x, storage, **shape):
    return binary.decode(binary.encode(binary.Shape(**shape), storage, x), x.shape, torch.float32)


def to_digits(value, digits):
    """The nearest number with this many significant binary digits."""
    fraction, exponent = math.frexp(value)
    return math.ldexp(round(fraction * 2**digits), exponent - digits)


def plain_low_bit(matrix, size, weight_type, digits):
    groups = []
    for w in matrix.flatten().double().split(size):
        scale = to_digits(max(w.abs().mean().item(), 1e-8), digits)
        groups.append(
            scale * (torch.where(w >= 0, 1, -1) if weight_type == "binary" else (w / scale).round().clamp(-1, 1))
        )
    return torch.cat(groups).view_as(matrix).float()


@pytest.mark.parametrize("size", [1, 8, 16, 7, 1000], ids="groups of {}".format)
@pytest.mark.parametrize("weight_type", ["binary", "ternary"])
@pytest.mark.parametrize("bits, digits", [("8", 4), ("16", 8)])
def test_low_bit_groups_run_across_rows_but_not_across_matrices(size, weight_type, bits, digits):
    stack = (torch.rand(2, 5, 24) + 0.01) * torch.randn(2, 5, 24).sign() * torch.tensor([1e-4, 3])[:, None, None]
    actual = rounded(stack, "low_bit", bitnet_group_size=size, weight_type=weight_type, scale_bits=bits)
    assert_identical(actual, torch.stack([plain_low_bit(matrix, size, weight_type, digits) for matrix in stack]))


@pytest.mark.parametrize("bits", ["8", "16"])
def test_zero_counts_as_plus_and_a_matrix_of_zeros_adds_nothing(bits):
    signs = rounded(torch.tensor([[[0.0, -0.0, -3, 1]]]), "low_bit", scale_bits=bits)
    assert signs.flatten().tolist() == [1, 1, -1, 1]
    assert rounded(torch.zeros(1, 4, 8), "low_bit", scale_bits=bits).unique().item() == pytest.approx(1e-8, rel=1 / 16)
    assert not rounded(torch.zeros(1, 4, 8), "low_bit", scale_bits=bits, weight_type="ternary").any()


def test_a_faint_group_keeps_its_signs_with_8_bit_scales():
    stack = torch.randn(1, 2, 128) * torch.tensor([[1], [1e-7]])
    assert_identical(rounded(stack, "low_bit").sign(), stack.sign())


@pytest.mark.parametrize("size", [0.005, 1e-6, 3000])
def test_fp8_keeps_four_digits_at_any_size(size):
    x = size * (torch.rand(6, 20) + 0.001) * torch.randn(6, 20).sign()
    assert rounded(x, "float").flatten().tolist() == [to_digits(value, 4) for value in x.flatten().tolist()]


def test_fp4_is_whole_steps_of_a_seventh_of_each_rows_largest():
    x = torch.tensor([[7, -3.4, 0.4, 2.6], [-0.875, 0.3, 0.07, 0], [0, 0, 0, 0]])
    assert rounded(x, "float", fp_storage="FP4").tolist() == [[7, -3, 0, 3], [-0.875, 0.25, 0.125, 0], [0] * 4]


def test_other_floats_are_bf16_and_controls_always_keep_16_bits():
    x = torch.randn(6, 20)
    assert_identical(rounded(x, "float", fp_storage="0"), x.bfloat16().float())
    for storage in ("0", "FP8", "FP4"):
        assert_identical(rounded(x, "control", fp_storage=storage), x.half().float())


CROWDED = "ATTN_PROJ_TYPE=tversky TVERSKY_FEATURE_POOLS=2 REFINER=1 EMBED_RANK=6 BIGRAM_HASH=1 DIFF_ATTN=1 MTP_HEADS=1"
FLOATS = {"embedding", "rank_proj", "bigram", "in_proj", "refiner", "o_features"}
LARGE = "VOCAB_SIZE=300 MODEL_DIM=288 EMBED_DIM=280 EMBED_RANK=270 TVERSKY_NUM_FEATURES=240 NUM_LAYERS=2"


@pytest.mark.parametrize("size", ["", LARGE], ids=["under 65536 weights", "over"])
@pytest.mark.parametrize(
    "head, low_bit, floats",
    [
        ("TIE_EMBEDDINGS=2", set(), {"out_proj", "correction"}),
        ("TIE_EMBEDDINGS=0", set(), {"head"}),
        ("LOGIT_HEAD_TYPE=tversky", {"prototypes"}, {"prototypes_features"}),
    ],
    ids=["tied", "own", "tversky"],
)
def test_a_tensors_role_decides_its_storage_and_not_its_size(size, head, low_bit, floats):
    trainer = new_trainer(**parsed(f"{CROWDED} {head} {size}"))
    codes = binary.final_codes(trainer)
    names = {kind: {key.split(".")[0] for key in codes if key.endswith(kind)} for kind in ("signs", "bytes", "values")}
    assert names["signs"] == {"qkv", "o", "up", "down"} | low_bit
    assert names["bytes"] - names["signs"] == FLOATS | floats
    assert names["values"] == trainer.masters.keys() - names["bytes"] - {"mtp"}
    assert {codes[f"{name}.values"].dtype for name in names["values"]} == {torch.float16}
    assert {codes[f"{name}.signs"].shape[2] for name in names["signs"]} == {16} and len(codes["o_features.bytes"]) == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "option", ["", "WEIGHT_TYPE=ternary FP_STORAGE=FP4 BITNET_GROUP_SIZE=48", "SCALE_BITS=16 FP_STORAGE=0"]
)
def test_the_artifact_decodes_to_the_weights_that_training_uses(option, dtype):
    world = cpu_world()
    world.dtype = dtype
    trainer = scrambled_trainer(world, **parsed(f"{CROWDED} {option}"))
    stored, _ = binary.unpack_artifact(binary.pack_artifact(binary.final_codes(trainer), {}), SCRIPT)
    trained = {name: x for name, x in trainer.model.state_dict().items() if name != "w.mtp"}
    assert_identical(dict(binary.decoded_model(trainer.run, stored, False).state_dict()), trained)


def test_after_a_step_the_model_holds_the_new_weights_rounded():
    take_step(trainer := scrambled_trainer())
    state = trainer.state()
    for name, storage in {"down": "low_bit", "embedding": "float", "in_proj": "float", "skip": "control"}.items():
        weights = state[f"weights.{name}"]
        assert_identical(trainer.model.w[name].detach(), rounded(weights, storage, bitnet_group_size=16))
        assert not torch.equal(trainer.model.w[name], weights)
