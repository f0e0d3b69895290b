"""The shared FP8 blocks against the same mathematics in fp32."""

import pytest
import torch
import torch.nn.functional as F
from kernel_checks import CLOSE_FP8, DTYPE, HOPPER, compare, needs_gpu, random, runs_kernels

from train_gpt_golf import E4M3, E5M2, Fp8Mlp, bounded_scale, gradient_scale, rms_norm, to_fp8, weights_to_fp8


@runs_kernels
@pytest.mark.parametrize(("dtype", "step"), [(E4M3, 1 / 8), (E5M2, 1 / 4)])
@pytest.mark.parametrize(("count", "padded", "width"), [(16, 16, 16), (70, 80, 144)])
def test_to_fp8(dtype, step, count, padded, width):
    x = random(count, width)
    rows, columns, value = to_fp8(x, bounded_scale(8.0, x, dtype))
    torch.testing.assert_close(rows.float() * value, x.float(), rtol=step, atol=value.item() * torch.finfo(dtype).tiny)
    assert torch.equal(columns.float(), F.pad(rows.float().T, (0, padded - count))) and columns.is_contiguous()


@needs_gpu
@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_values_past_the_scale_saturate(dtype):
    x = random(16, 16).abs() + 100
    assert (to_fp8(x, bounded_scale(1.0, x, dtype)).rows.float() == torch.finfo(dtype).max).all()


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e12])
def test_a_gradient_scale_has_room_for_rows_that_it_did_not_see(size):
    grad = size * (1 + torch.rand(1000, 8))
    grad[1], grad[2] = 1000 * size, size / 10000
    scale = gradient_scale(grad)
    torch.testing.assert_close((grad / scale.value).to(scale.dtype).float() * scale.value, grad, rtol=1 / 8, atol=0)
    assert torch.frexp(scale.value).mantissa == 0.5


def compare_mlps(inputs, leak, gain, whole, upstream=None):
    def fused(x, up, down):
        return Fp8Mlp.apply(x, up, down, weights_to_fp8(torch.stack([up, down])), leak, gain, whole)

    def twin(x, up, down):
        out = F.leaky_relu((gain * rms_norm(x) if whole else x) @ up.T, leak).square() @ down
        return x + out if whole else out

    compare(fused, twin, inputs, CLOSE_FP8, upstream=upstream)


@runs_kernels
@pytest.mark.parametrize(("count", "width"), [(1, 16), (139, 48), *[(4099, 512), (4112, 1024)] * HOPPER])
@pytest.mark.parametrize(("leak", "gain", "whole"), [(0.0, 1.0, True), (0.5, 0.3, True), (0.5, 0.3, False)])
def test_mlp(count, width, leak, gain, whole):
    x = random(count, width, scale=0.1) if whole else (gain * rms_norm(random(count, width))).to(DTYPE)
    matrices = [random(3 * width, width, scale=width**-0.5 / gain) for _ in range(2)]
    compare_mlps([x, *matrices], leak, gain, whole)


@runs_kernels
@pytest.mark.parametrize(("weights", "gradient"), [(0.01, 1e6), (100.0, 1e-6)])
def test_the_mlp_saturates_neither_at_any_size_nor_for_inputs_along_its_weights(weights, gradient):
    up, down = (random(64, 64, scale=weights / 8) for _ in range(2))
    compare_mlps([rms_norm(up).to(DTYPE), up, down], 0.5, 1.0, False, [gradient * down.float() / weights])


@runs_kernels
def test_an_mlp_whose_output_starts_at_zero_learns():
    x, up = rms_norm(random(48, 32)).to(DTYPE), random(64, 32)
    compare_mlps([x, up, torch.zeros_like(up)], 0.5, 1.0, True)
