"""The arithmetic on factors against gradients that are formed token by token, as a CPU and as a GPU would do it."""

import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rowsift_services.modeling.gradients import experts, factors, products
from rowsift_services.modeling.gradients.experts import Routed, Routing
from rowsift_services.modeling.gradients.factors import FactoredGradients, Lookup, Outer
from rowsift_services.modeling.gradients.token_layout import TokenLayout

CPU = torch.device("cpu")
# Unsorted, with repeats, and with rows that outgrow a tile of visits.
COUNTS = [40, 3, 300, 41, 41, 1, 38, 290]


@pytest.fixture(params=["cpu", "as a gpu"])
def device_kind(request, monkeypatch):
    monkeypatch.setattr(products, "is_launch_bound", lambda _: request.param != "cpu")


def by_row(counts, terms):
    return torch.stack([part.sum(0) for part in terms.double().split(counts)])


def outer(counts, m, n, dtype=torch.float32):
    left, right = torch.randn(sum(counts), m).to(dtype), torch.randn(sum(counts), n).to(dtype)
    formed = by_row(counts, left.double()[:, :, None] * right[:, None])
    return Outer(left, right, TokenLayout(counts, CPU)), formed


def lookup(counts, m, n):
    ids, right = torch.randint(m, [sum(counts)]), torch.randn(sum(counts), n)
    return Lookup(ids, right, TokenLayout(counts, CPU)), by_row(counts, torch.eye(m)[ids, :, None] * right[:, None])


def routed(counts, m, n, dtype=torch.float32):
    """Return a factor for five experts. Every token visits expert 1, and none visits expert 0."""
    choices = torch.stack([torch.ones(sum(counts), dtype=torch.long), torch.randint(2, 5, [sum(counts)])], 1)
    visit_counts = [2 * count for count in counts]
    left, right = torch.randn(choices.numel(), m).to(dtype), torch.randn(choices.numel(), n).to(dtype)
    terms = torch.einsum("ve,vm,vn->vemn", torch.eye(5).double()[choices.flatten()], left.double(), right.double())
    routing = Routing.from_choices(choices, 5, TokenLayout(visit_counts, CPU))
    return Routed(left[routing.places], right[routing.places], routing), by_row(visit_counts, terms)


def combined(*made):
    uses, formed = zip(*made, strict=True)
    total = sum(formed)
    scales = torch.rand(len(total), dtype=torch.float64) + 0.5
    gradients = FactoredGradients("weight", total.shape[1:], list(range(len(total))), scales, uses)
    return gradients, total * scales.view(-1, *[1] * (total.ndim - 1))


FEWER = [max(1, count // 7) for count in reversed(COUNTS)]
CASES = {
    "thin": lambda: combined(outer(COUNTS, 2, 8)),
    "wide": lambda: combined(outer(FEWER, 96, 80)),
    "tied": lambda: combined(lookup(COUNTS, 12, 8), outer(FEWER, 12, 8)),
    "each twice": lambda: combined(*(make(counts, 12, 8) for make in (outer, lookup) for counts in (COUNTS, FEWER))),
    "small experts": lambda: combined(routed(COUNTS, 8, 4)),
    "large experts": lambda: combined(routed(COUNTS, 32, 36)),
    "unaligned experts": lambda: combined(routed(COUNTS, 35, 33)),
    "shared experts": lambda: combined(routed(COUNTS, 8, 4), routed(COUNTS, 8, 4)),
}


def assert_close(found, expected, tolerance=1e-5):
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=tolerance * float(expected.abs().max()))


@pytest.mark.usefixtures("device_kind")
@pytest.mark.parametrize("entries_at_once", [1 << 23, 1 << 8])
@pytest.mark.parametrize("case", CASES)
def test_every_result_equals_that_of_the_formed_gradients(case, entries_at_once, monkeypatch):
    monkeypatch.setattr(factors, "_FORMED_ENTRIES", entries_at_once)
    monkeypatch.setattr(factors, "_MAX_FORMED_ENTRIES", entries_at_once // 32)
    monkeypatch.setattr(experts, "_ENTRIES_AT_ONCE", entries_at_once)
    torch.manual_seed(0)
    gradients, expected = CASES[case]()
    flat = expected.flatten(1)

    assert_close(torch.cat([formed for _, formed in gradients.formed()]), expected)
    torch.testing.assert_close(gradients.squared_norms(), flat.square().sum(1), rtol=1e-5, atol=0)
    for count in (1, 20):
        directions = torch.randn(count, *gradients.shape)
        dots, squares = gradients.dots_and_squares(directions)
        assert_close(dots, flat @ directions.flatten(1).double().T)
        assert_close(gradients.dots(directions), dots)
        assert_close(squares, flat.square().sum(1))

    weights = torch.randn(4, len(flat), dtype=torch.float64)
    weights[1], weights[2, ::2], weights[3, 3:] = 0, 0, 0
    totals = torch.ones(4, *gradients.shape)
    gradients.add_to(totals, weights)
    assert_close(totals.flatten(1), 1 + weights @ flat)

    left, right = torch.randn(gradients.shape[-2], 3), torch.randn(gradients.shape[-1], 5)
    projected = torch.cat([formed for _, formed in gradients.projected(left, right).formed()])
    assert_close(projected, left.double().T @ expected @ right.double())


@pytest.mark.usefixtures("device_kind")
@pytest.mark.parametrize(("make", "sides"), [(outer, (8, 16)), (outer, (64, 64)), (routed, (8, 16))])
def test_bfloat16_factors_are_summed_in_float32(make, sides):
    """A sum of 2,048 terms in bfloat16 would stop growing. Each product's own rounding, of 0.4% at most, is allowed."""
    torch.manual_seed(0)
    gradients, expected = combined(make([2048, 100], *sides, torch.bfloat16))
    norms = expected.flatten(1).norm(dim=1)
    dots, squares = gradients.dots_and_squares(expected[:1].float())
    torch.testing.assert_close(squares.sqrt(), norms, rtol=2e-3, atol=0)
    torch.testing.assert_close(
        dots[:, 0] / norms, expected.flatten(1) @ expected[0].flatten() / norms, rtol=0, atol=2e-3 * float(norms[0])
    )
    total = torch.zeros(1, *gradients.shape)
    gradients.add_to(total, torch.ones(1, 2, dtype=torch.float64))
    assert (total[0] - expected.sum(0)).norm() <= 4e-3 * expected.sum(0).norm()


class OperationCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
        self.count += 1
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("makers", [[outer], [lookup, outer], [routed]], ids=["linear", "tied", "experts"])
def test_a_gpu_is_given_no_more_operations_for_more_distinct_lengths(makers, monkeypatch):
    monkeypatch.setattr(products, "is_launch_bound", lambda _: True)

    def count_operations(distinct):
        counts = sorted(itertools.islice(itertools.cycle(range(100, 100 - distinct, -1)), 24), reverse=True)
        gradients, _ = combined(*(make(counts, 8, 8) for make in makers))
        with OperationCounter() as counter:
            gradients.dots_and_squares(torch.ones(1, *gradients.shape))
            gradients.add_to(torch.zeros(1, *gradients.shape), torch.ones(1, 24, dtype=torch.float64))
            list(gradients.projected(torch.ones(8, 4), torch.ones(8, 4)).formed())
        return counter.count

    assert count_operations(24) == count_operations(2)


def test_an_expert_with_no_tokens_gets_nothing_even_if_the_kernel_leaves_its_memory_unwritten(monkeypatch):
    grouped_mm = torch.nn.functional.grouped_mm

    def leaving_garbage(*args, **kwargs):
        return grouped_mm(*args, **kwargs).index_fill(0, torch.tensor([0, 2]), torch.nan)

    monkeypatch.setattr(products, "is_launch_bound", lambda _: True)
    monkeypatch.setattr(torch.nn.functional, "grouped_mm", leaving_garbage)
    left, right = torch.randn(2, 12, 8, generator=torch.Generator().manual_seed(0))
    totals = torch.zeros(4, 8, 8)
    products.add_group_products(totals, left, right, torch.tensor([0, 4, 4, 12], dtype=torch.int32))
    expected = [left[tokens].T @ right[tokens] for tokens in (slice(0), slice(4), slice(0), slice(4, 12))]
    torch.testing.assert_close(totals, torch.stack(expected))
