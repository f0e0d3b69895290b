"""Compares kernels with their twins: in bf16 on a Hopper GPU, or in fp32 in Triton's interpreter."""

import os

import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
HOPPER = not INTERPRETED and torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0)
DEVICE, DTYPE = (torch.device("cuda"), torch.bfloat16) if HOPPER else (torch.device("cpu"), torch.float32)
# Relative distance from the twin in fp32. bf16 rounds each value by up to 0.004, and an operation rounds a few times.
CLOSE = 0.01 if HOPPER else 1e-4
# An e4m3 number is off by up to 1/16 and an e5m2 one by 1/8, on average by less than half of that. A gradient of the
# MLP passes through two of the coarser roundings and about five of the finer.
CLOSE_FP8 = 0.15
runs_kernels = pytest.mark.skipif(not (HOPPER or INTERPRETED), reason="needs a Hopper GPU")
needs_gpu = pytest.mark.skipif(not HOPPER, reason="needs a Hopper GPU")


def cast_as_hopper_does(values, source, target, rounding, original=interpreter._convert_float):
    """The interpreter's own casts to FP8 lose the carry when they round up, and do not saturate."""
    formats = {tl.float8e4nv: torch.float8_e4m3fn, tl.float8e5: torch.float8_e5m2}
    if target in formats:
        largest = torch.finfo(formats[target]).max
        return torch.tensor(values).clamp(-largest, largest).to(formats[target]).view(torch.uint8).numpy()
    if source in formats:
        wide = torch.tensor(values).view(formats[source]).float()
        return (wide.half() if target == tl.float16 else wide).numpy()
    return original(values, source, target, rounding)


if INTERPRETED:
    interpreter._convert_float = cast_as_hopper_does


def random(*size, dtype=DTYPE, scale=1.0):
    return (scale * torch.randn(size, device=DEVICE)).to(dtype)


def random32(*size, scale=1.0):
    return random(*size, dtype=torch.float32, scale=scale)


def distance(x, twin):
    return ((x.float() - twin).norm() / twin.norm().clamp(min=1e-3)).item()


def compare(fused, twin, inputs, close=CLOSE, used=None, upstream=None):
    """Runs `fused` on the inputs and `twin` on fp32 copies, and sends the same gradients back through both."""
    results = []
    for function, leaves in (fused, [x.clone() for x in inputs]), (twin, [x.float().clone() for x in inputs]):
        outputs = function(*(x.requires_grad_() for x in leaves))
        outputs = [y for y in (outputs if isinstance(outputs, tuple) else [outputs]) if y is not None]
        ends = outputs[:used]
        upstream = upstream or [torch.randn_like(y) for y in ends]
        grads = torch.autograd.grad(ends, leaves, [d.to(y.dtype) for d, y in zip(upstream, ends, strict=True)])
        results.append([*(y.detach() for y in outputs), *grads])
    distances = [distance(x, reference) for x, reference in zip(*results, strict=True)]
    assert all(value < close for value in distances), distances


SIZES = [(1, 64), (37, 72), *[(4099, 512), (777, 1536)] * HOPPER]
