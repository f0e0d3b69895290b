"""The full-width binary model's kernels, compiled for an H100 without one."""

import numpy as np
import pytest
import torch
from hopper_compiler import SHARED_MEMORY, compiling_only, packs_and_splits_a_cast

import train_gpt_binary as binary


@pytest.mark.slow
def test_the_kernels_fit_and_another_length_or_batch_compiles_nothing(monkeypatch):
    """No kernel runs, and the library's FP8 products are left out, so the numbers mean nothing."""

    def product(a, b, dtype, fast=False):
        return torch.zeros(len(a.rows), len(b.rows), dtype=dtype)

    monkeypatch.setattr(binary, "matmul_fp32", lambda a, b: a.float() @ b.float())
    monkeypatch.setattr(binary, "product", product)
    cfg = binary.Settings(vocab_size=8192, num_layers=4)
    model = binary.Model(cfg, binary.FUSED, torch.bfloat16, binary.parts_of(cfg, False))

    def both_precisions(count, length):
        for fp8 in (False, True):
            model.ops = model.ops._replace(fp8=fp8)
            model.learn(binary.pack(np.zeros((count, length + 1)), torch.device("cpu")))

    with compiling_only() as kernels:
        model.round_to_fp8()
        both_precisions(2, 16)
        warmed_up = set(kernels)
        both_precisions(2, 8)
    assert set(kernels) == warmed_up and len(kernels) > 20
    assert max(kernel.metadata.shared for kernel in kernels.values()) <= SHARED_MEMORY
    assert not [kernel.name for kernel in kernels.values() if packs_and_splits_a_cast(kernel)]
