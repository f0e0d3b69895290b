"""Orthogonalisation and the chunked head."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import train_gpt_golf as golf


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_orthogonalisation_keeps_the_singular_vectors_and_levels_the_values(shape):
    scales = torch.tensor([1e-3, 1, 1e3])[:, None, None]
    stack = scales * torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    u, _, vh = torch.linalg.svd(stack, full_matrices=False)
    core = u.mT @ golf.orthogonalise(stack, golf.POLAR_EXPRESS) @ vh.mT
    values = core.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(core, values.diag_embed(), rtol=0, atol=1e-3)
    assert (values - 1).abs().max() < 0.15


def test_zeros_stay_zeros():
    assert not golf.orthogonalise(torch.zeros(1, 4, 8), golf.POLAR_EXPRESS).any()


@pytest.mark.parametrize("held", [1, 5, 1000], ids=["a row a chunk", "a ragged last chunk", "one chunk"])
def test_the_chunked_head_equals_the_whole(monkeypatch, held):
    monkeypatch.setattr(golf, "HEAD_ROWS", held)
    generator = torch.Generator().manual_seed(0)
    inputs = hidden, weight = [torch.randn(rows, 8, generator=generator, requires_grad=True) for rows in (13, 11)]
    targets = torch.arange(13) % 12 - 1  # two are not scored
    head = partial(golf.Head, row_losses=partial(golf.row_losses_twin, cap=4.0))
    total, each = golf.ChunkedHead.apply(hidden, weight, targets, head)
    expected = F.cross_entropy(4 * torch.tanh(hidden @ weight.T / 4), targets, ignore_index=-1, reduction="none")
    torch.testing.assert_close((total, each), (expected.sum(), expected))
    torch.testing.assert_close(torch.autograd.grad(total / 3, inputs), torch.autograd.grad(expected.sum() / 3, inputs))
