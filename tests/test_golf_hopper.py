"""The full-size model's kernels, compiled for an H100 without one."""

import torch
from golf_runs import packed
from hopper_compiler import SHARED_MEMORY, compiling_only
from runs import documents

import train_gpt_golf as golf


def test_the_kernels_fit_and_other_lengths_compile_nothing(monkeypatch):
    monkeypatch.setattr(golf, "matmul_fp32", lambda a, b: a.float() @ b.float())
    model = golf.Model(golf.Settings(vocab_size=8192), golf.FUSED, torch.bfloat16)

    def both_orders(*lengths):
        for model.looped in (False, True):
            model.loss(packed(documents(*lengths), 2048))[0].backward()

    with compiling_only() as kernels:
        both_orders(9, 8)
        warmed_up = set(kernels)
        both_orders(3, 2, 3)
    assert set(kernels) == warmed_up and len(kernels) > 10
    assert max(kernel.metadata.shared for kernel in kernels.values()) <= SHARED_MEMORY
