import pytest
import torch
from torch.nn.functional import logsigmoid

from ppdeep import bits, products


@torch.no_grad()
def test_a_large_product_is_right_for_any_layout_of_its_factors():
    x, table, bias = torch.randn(100, 300), torch.randn(600, 600), torch.randn(400)[::2]
    for weight in (
        table[:200, :300].clone(),
        table[:300, :200].clone().T,
        table[::3, ::2],
        table[:1, :300].expand(200, -1),
    ):
        expected = x.double() @ weight.double().T + bias
        torch.testing.assert_close(products.linear(x, weight, bias).double(), expected, atol=1e-3, rtol=0)


def test_flips_have_their_probability_even_when_it_is_below_sixteen_bits():
    probs = torch.tensor([0.0, 4e-6, 0.3, 1 - 4e-6, 1.0]).repeat_interleave(100)
    counts = sum(bits.flip(probs, (10_000, 500)).sum(0).double() for _ in range(20)).view(5, 100).sum(1)
    expected = 2e7 * probs[::100].double()
    assert ((counts - expected).abs() <= 4 * (expected * (1 - probs[::100])).sqrt()).all()
    assert torch.corrcoef(bits.flip(torch.full((20_000, 8), 0.5)).T).triu(1).abs().max() < 0.03


@pytest.mark.parametrize(("width", "spread"), [(784, 3.0), (125, 3.0), (64, 60.0)])
def test_summed_log_sigmoids_equal_torchs_with_two_derivatives(width, spread):
    logits = (spread * torch.randn(200, width)).requires_grad_()
    signs = torch.randint(-1, 2, (3, 200, width)).float()
    results = []
    for total in (bits.log_sigmoid_sum(logits, signs), logsigmoid(signs * logits).sum(-1)):
        (quick,) = torch.autograd.grad(total.sum(), logits, retain_graph=True)
        (first,) = torch.autograd.grad(total.sum(), logits, create_graph=True)
        results.append([total, quick, torch.autograd.grad(first.sum(), logits)[0]])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("density", [0.0, 0.1, 0.6])
def test_sparse_products_equal_dense_ones(density):
    left = (torch.randn(2, 60, 300) * (torch.rand(2, 60, 300) < density)).requires_grad_()
    right, weights = torch.randn(400, 300).T.requires_grad_(), torch.randn(2, 60, 400)
    ours, theirs = (
        [product, *torch.autograd.grad((product * weights).sum(), [left, right])]
        for product in (bits.times(left, right), left @ right)
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
