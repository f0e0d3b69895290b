"""The full-width medium model's kernels, compiled for an H100 without one."""

import pytest
import torch
from hopper_compiler import SHARED_MEMORY, compiling_only, packs_and_splits_a_cast
from medium_runs import BOS, documents
from runs import Lines, cpu_world

import train_gpt_medium as medium


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes", [{"fp8": False}, {"fp8_blocks": True, "sampled_softmax": True}], ids=["bf16", "fp8"]
)
def test_the_kernels_fit_and_none_compiles_after_the_warm_up(monkeypatch, changes):
    """No kernel runs, and the library's largest products are left out, so the numbers mean nothing."""

    def product(a, b, *_, out_dtype=None, **options):
        return torch.zeros(len(a), b.shape[1], dtype=out_dtype or torch.float32)

    monkeypatch.setattr(medium, "matmul_fp32", product)
    monkeypatch.setattr(torch, "_scaled_mm", product)
    monkeypatch.setattr(medium, "product", lambda a, b, dtype, fast=False: product(a.rows, b.rows.T, out_dtype=dtype))
    monkeypatch.setattr(torch, "baddbmm", lambda x, *_, **options: x.contiguous())
    world, shards = cpu_world(), [documents(*[23, 5, 60, 2, 17] * 20)]
    world.dtype = torch.bfloat16
    cfg = medium.Settings(vocab_size=500, num_layers=4, iterations=12, train_batch_tokens=64, batch_rows=1, **changes)
    run = medium.Run(cfg, world, Lines(), BOS, medium.FUSED, 64)
    with compiling_only() as kernels:
        medium.warm_up(run, shards)
        warmed_up, trainer = set(kernels), medium.Trainer(run, shards)
        for step in (0, 1, 2, 3, 8, 11):
            trainer.step(step, medium.schedule(cfg, step))
    assert set(kernels) == warmed_up and len(kernels) > 20
    assert max(kernel.metadata.shared for kernel in kernels.values()) <= SHARED_MEMORY
    assert not [kernel.name for kernel in kernels.values() if packs_and_splits_a_cast(kernel)]
