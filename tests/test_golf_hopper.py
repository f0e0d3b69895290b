"""The full-size model's kernels, compiled for an H100 without one."""

import torch
from golf_runs import packed
from hopper_compiler import SHARED_MEMORY, compiling_only, packs_and_splits_a_cast
from runs import documents

import train_gpt_golf as golf


def test_the_kernels_fit_and_other_lengths_compile_nothing(monkeypatch):
    monkeypatch.setattr(golf, "matmul_fp32", lambda a, b: a.float() @ b.float())
    monkeypatch.setattr(
        golf, "product", lambda a, b, dtype, fast=False: torch.zeros(len(a.rows), len(b.rows), dtype=dtype)
    )
    model = golf.Model(golf.Settings(vocab_size=8192), golf.FUSED._replace(fp8_mlp=golf.Fp8Mlp.apply), torch.bfloat16)

    def both_orders(*lengths):
        for model.looped, fp8 in (False, False), (True, False), (True, True):
            model.loss(packed(documents(*lengths), 2048), fp8)[0].backward()

    with compiling_only() as kernels:
        both_orders(9, 8)
        warmed_up = set(kernels)
        both_orders(3, 2, 3)
    assert set(kernels) == warmed_up and len(kernels) > 10
    assert max(kernel.metadata.shared for kernel in kernels.values()) <= SHARED_MEMORY
    assert not [kernel.name for kernel in kernels.values() if packs_and_splits_a_cast(kernel)]
