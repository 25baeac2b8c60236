"""The losses on two views, against loops over their definitions."""

import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import tensor
from torch.func import grad, hessian, jacrev, vmap

from fnunsup.objectives import barlow_twins, byol, clip, contrastive, info_nce, nt_xent, siglip, vicreg, vicreg_terms
from fnunsup.testing import check_objective
from fnunsup.train.backends.tracing import trace
from tests.helpers import ROOT, assert_close, assert_equal, normal
from tests.memory import largest_tensor

X, NEGATIVES = normal(0, 7, 4), normal(2, 5, 4)
Y = X + normal(1, 7, 4)
GROUPS, NEGATIVE_GROUPS = tensor([0, 0, 1, 2, 2, 2, -3]), tensor([2, 0, 9, 2, 1])


def cosine(a, b):
    return a @ b / (a.norm() * b.norm())


def pick(query, key, negatives, temperature):
    scores = [(cosine(query, other) / temperature).exp() for other in [key, *negatives]]
    return -(scores[0] / sum(scores)).log()


def naive_nt_xent(z1, z2, temperature, groups):
    def both_ways(i):
        others = [z[j] for z in (z1, z2) for j in range(len(z1)) if groups[j] != groups[i]]
        return (pick(z1[i], z2[i], others, temperature) + pick(z2[i], z1[i], others, temperature)) / 2

    return torch.stack([both_ways(i) for i in range(len(z1))])


def naive_info_nce(queries, keys, negatives, temperature, groups):
    rows = zip(queries, keys, groups, strict=True)
    return torch.stack([pick(q, k, negatives[group != NEGATIVE_GROUPS], temperature) for q, k, group in rows])


def naive_vicreg_terms(z1, z2):
    width = z1.shape[1]
    hinges = [max(0, 1 - math.sqrt(column.var() + 1e-4)) for z in (z1, z2) for column in z.T]
    pairs = [(i, j) for i in range(width) for j in range(width) if i != j]
    covariances = [torch.cov(z[:, pair].T)[0, 1] ** 2 for z in (z1, z2) for pair in pairs]
    return ((z1 - z2) ** 2).mean(), sum(hinges) / len(hinges), sum(covariances) / width


def naive_barlow_twins(z1, z2, redundancy):
    total = 0
    for i, a in enumerate(z1.T):
        for j, b in enumerate(z2.T):
            spread = ((a.var(correction=0) + 1e-5) * (b.var(correction=0) + 1e-5)).sqrt()
            correlation = ((a - a.mean()) * (b - b.mean())).mean() / spread
            total += (1 - correlation) ** 2 if i == j else redundancy * correlation**2
    return total


def grouped_nt_xent(z1, z2, temperature, groups=GROUPS):
    return nt_xent(z1, z2, temperature, groups=groups)


def grouped_info_nce(queries, keys, negatives, temperature, groups):
    return info_nce(queries, keys, negatives, temperature, groups=groups, negative_groups=NEGATIVE_GROUPS)


@pytest.fixture(params=[1 << 22, 28], ids=["whole", "in blocks"])
def blocks(request, monkeypatch):
    monkeypatch.setattr(contrastive, "_BLOCK", request.param)


def test_nt_xent_leaves_out_its_own_group(blocks):
    check_objective(grouped_nt_xent, X, Y, tensor(0.3), GROUPS, reference=naive_nt_xent, coupled=True)
    assert_close(nt_xent(X, Y, 0.3), naive_nt_xent(X, Y, 0.3, range(7)))


def test_info_nce(blocks):
    scaling = {"scaling": lambda q, k, n, *rest: (2 * q, 3 * k, 4 * n, *rest)}
    check_objective(grouped_info_nce, X, Y, NEGATIVES, tensor(0.3), GROUPS, reference=naive_info_nce, invariant=scaling)
    assert_close(info_nce(X, Y, NEGATIVES, 0.3), naive_info_nce(X, Y, NEGATIVES, 0.3, [-1] * 7))


def test_clip_picks_from_the_other_modality_alone(blocks):
    def naive(z1, z2, temperature, groups):
        def one_way(a, b):
            return torch.stack([pick(a[i], b[i], b[groups != group], temperature) for i, group in enumerate(groups)])

        return (one_way(z1, z2) + one_way(z2, z1)) / 2

    def grouped(z1, z2, temperature, groups):
        return clip(z1, z2, temperature, groups=groups)

    check_objective(grouped, X, Y, tensor(0.3), GROUPS, reference=naive, coupled=True)
    logits, partners = torch.cosine_similarity(X[:, None], Y, dim=2) / 0.3, torch.arange(7)
    assert_close(clip(X, Y, 0.3).mean(), (F.cross_entropy(logits, partners) + F.cross_entropy(logits.T, partners)) / 2)


def test_siglip_is_a_logistic_loss_for_every_pairing(blocks):
    def naive(z1, z2, temperature, bias, groups):
        logits, partners = torch.cosine_similarity(z1[:, None], z2, dim=2) / temperature + bias, torch.eye(7).to(z1)
        counted = partners + (groups[:, None] != groups)
        return F.binary_cross_entropy_with_logits(logits, partners, counted, reduction="none").sum(1)

    def grouped(z1, z2, temperature, bias, groups):
        return siglip(z1, z2, temperature, bias, groups=groups)

    check_objective(grouped, X, Y, tensor(0.3), tensor(-2.0), GROUPS, reference=naive, coupled=True)
    assert_close(siglip(X, Y, 0.01, -10), naive(X, Y, 0.01, -10, torch.arange(7)))


def test_a_row_with_no_negative_left_has_no_loss_and_no_gradient(blocks):
    def total(z):
        return nt_xent(z, Y, 0.01, groups=torch.zeros(7, dtype=torch.int64)).sum()

    assert total(X) == 0
    assert_equal(grad(total)(X), torch.zeros_like(X))


@pytest.mark.slow
def test_blocks_have_the_derivatives_of_the_loops_under_every_transform(monkeypatch):
    monkeypatch.setattr(contrastive, "_BLOCK", 70)
    x, y, temperatures = X.double(), Y.double(), tensor([0.3, 0.7]).double()

    def derivatives(loss):
        def total(x, temperature):
            return loss(x, y, temperature, GROUPS).square().sum()

        jacobian = vmap(jacrev(lambda x, temperature: loss(x, y, temperature, GROUPS)), (None, 0))
        second = jacrev(grad(total), (0, 1))(x, temperatures[0])
        return jacobian(x, temperatures), second, hessian(total)(x, temperatures[0])

    assert_close(derivatives(grouped_nt_xent), derivatives(naive_nt_xent), rtol=1e-9, atol=1e-9)
    step = vmap(grad(lambda x, temperature: grouped_nt_xent(x, y, temperature).sum()), (None, 0))
    graph, constants, rebuild = trace(step, 2 * y, temperatures + 1)
    assert_close(rebuild(graph(*constants, x, temperatures)), step(x, temperatures))


def test_plain_autograd_under_autocast_keeps_float32(blocks):
    x = X.clone().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        losses = grouped_nt_xent(x, Y, 0.1)
    losses.sum().backward()
    assert_close(losses, naive_nt_xent(X, Y, 0.1, GROUPS))
    assert_close(x.grad, grad(lambda x: naive_nt_xent(x, Y, 0.1, GROUPS).sum())(X))


PEAK = """
import torch, fnunsup as fu
def held(name):
    return 1024 * int(open("/proc/self/status").read().split(name)[1].split()[0])
z = fu.random.normal(fu.random.key(0), (2, 8192, 128))
slope = torch.func.grad(lambda z: fu.objectives.nt_xent(*z, 0.2).mean())
slope(z[:, :1100])
before = held("VmRSS:")
assert slope(z).isfinite().all()
print(held("VmHWM:") - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_nt_xent_at_batch_8192_takes_under_a_gigabyte_with_its_gradient():
    # The process's peak, since small blocks would not help if the backward pass kept them all.
    done = subprocess.run([sys.executable, "-c", PEAK], capture_output=True, text=True, cwd=ROOT, check=True)
    print(f"{int(done.stdout) / 1e6:.0f} MB")
    assert int(done.stdout) < 0.6e9


def test_no_tensor_is_larger_than_a_block():
    z = normal(0, 1500, 2).requires_grad_()
    assert largest_tensor(lambda: nt_xent(z, z, 0.5).sum().backward())[1] <= 1 << 22 < 3000**2
    z = z.repeat(2, 1)
    assert largest_tensor(lambda: (clip(z, z, 0.5) + siglip(z, z, 0.5, -5)).sum().backward())[1] <= 1 << 22


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.uint8])
def test_narrow_dtypes_zero_rows_and_a_queue_that_is_not_normalised(dtype):
    z = tensor([[0, 0], [1, 0]], dtype=dtype)
    assert nt_xent(z, z, 0.5).mean().item() == pytest.approx(0.6691, abs=5e-5)
    assert info_nce(z[1:], z[1:], 10 * z[1:], 1).item() == pytest.approx(0.6931, abs=5e-5)
    assert_close(byol(z, z), tensor([2.0, 0]))
    large = (40 * X + 128).clamp(0, 255).to(dtype)
    for loss in vicreg, barlow_twins:
        assert_close(loss(large, large.flip(0)), loss(large.double(), large.flip(0).double()).float())


def test_byol():
    def naive(prediction, target):
        return ((prediction / prediction.norm(dim=1)[:, None] - target / target.norm(dim=1)[:, None]) ** 2).sum(1)

    check_objective(byol, X, Y, reference=naive, fixed="target")
    check_objective(lambda x, y: byol(x, y, stop_gradient=False), X, Y, reference=naive)
    assert_equal(grad(lambda target: byol(X, target).sum())(Y), torch.zeros_like(Y))


@pytest.mark.parametrize("width", [4, 9])
def test_vicreg_and_barlow_twins(width):
    z1 = normal(0, 7, width)
    z2 = 0.5 * z1 + 0.6 * normal(1, 7, width)
    shifting = {"shifting": lambda z1, z2, weights: (z1 + 3, z2 + 3, weights)}

    def weighted(z1, z2, weights):
        return vicreg(z1, z2, invariance=weights[0], variance=weights[1], covariance=weights[2])

    def naive(z1, z2, weights):
        return sum(weight * term for weight, term in zip(weights, naive_vicreg_terms(z1, z2), strict=True))

    def twins(z1, z2, redundancy):
        return barlow_twins(z1, z2, redundancy=redundancy)

    check_objective(weighted, z1, z2, tensor([2.0, 3, 5]), reference=naive, scalar=True, invariant=shifting)
    check_objective(twins, z1, z2, tensor(0.2), reference=naive_barlow_twins, scalar=True, invariant=shifting)
    assert_close(vicreg(z1, z2), naive(z1, z2, [25, 25, 1]))
    assert_close(barlow_twins(z1, z2), naive_barlow_twins(z1, z2, 0.005))


def test_an_offset_and_one_dominant_column_cost_no_digits():
    z1, z2 = (z * tensor([1000, 1, 1, 1]) + 30000 for z in (X, Y))
    wanted = tensor([float(term) for term in naive_vicreg_terms(z1.double(), z2.double())])
    assert_close(torch.stack(vicreg_terms(z1, z2)), wanted)
    assert_close(barlow_twins(z1, z2), naive_barlow_twins(z1.double(), z2.double(), 0.005).float())


def test_collapse_is_penalised_and_wide_codes_need_no_square_of_their_width():
    z = torch.ones(8, 4096)
    (first, second), largest = largest_tensor(lambda: (vicreg(z, z), barlow_twins(z, z)))
    assert (first.item(), second.item(), largest) == pytest.approx((25 * 0.99, 4096, z.numel()))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nt_xent(X, Y, 0.5, groups=GROUPS[:3]), "one integer for each of 7 rows"),
        (lambda: nt_xent(X, Y, 0.5, groups=GROUPS.float()), "one integer for each of 7 rows"),
        (lambda: info_nce(X, Y, NEGATIVES.T, 0.5), "`negatives` must be"),
        (lambda: info_nce(X, Y, NEGATIVES[:0], 0.5), "`negatives` must be"),
        (lambda: info_nce(X, Y, NEGATIVES, 0), "`temperature` must be in"),
        (lambda: info_nce(X, Y, NEGATIVES, 0.5, groups=GROUPS), "both or neither"),
        (lambda: byol(X, Y[:1]), "shapes must match"),
        (lambda: vicreg(X[:1], Y[:1]), "two or more"),
        (lambda: vicreg(X, Y, variance=-1), "`variance` must be in"),
        (lambda: barlow_twins(X[None], Y[None]), r"\[rows, width\]"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
