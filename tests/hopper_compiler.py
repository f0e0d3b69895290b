"""Compiles Triton kernels for an H100 on a machine that has none."""

import re
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

SHARED_MEMORY = 227 * 1024  # that a program may have


def packs_and_splits_a_cast(kernel):
    """Whether a pair cast to FP8 is both joined into a word and cut into bytes, which ptxas 12.8 gets wrong."""
    ptx = kernel.asm["ptx"]
    pairs = set(re.findall(r"cvt\.rn\.satfinite\.e\dm\dx2\.f32\s+(%rs\d+)", ptx))
    joined = {pair for both in re.findall(r"mov\.b32\s+%r\d+, \{(%rs\d+), (%rs\d+)\}", ptx) for pair in both}
    return bool(pairs & joined & set(re.findall(r"shr\.u16\s+%rs\d+, (%rs\d+), 8", ptx)))


@contextmanager
def compiling_only():
    """Launches run nothing. Yields the compiled kernels, by their hash."""
    kernels, launch = {}, triton.JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: "absent",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )

    def compile_only(function, *arguments, warmup, **options):
        kernel = launch(function, *arguments, warmup=True, **options)
        kernels[kernel.hash] = kernel

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "run", compile_only),
    ):
        yield kernels
