import math
from functools import partial

import numpy as np
import pytest
import torch
from scipy import special, stats
from torch import nn, tensor

import fnunsup as fu
from fnunsup.objectives import (
    elbo,
    em_bound,
    gaussian_kl,
    gradient_penalty,
    kmeans_j,
    log_likelihood,
    minimax,
    nearest_center,
    noise_prediction,
    nt_xent,
)
from fnunsup.testing import check_objective
from fnunsup.train.backends.tracing import trace
from tests.helpers import assert_close, normal

X, Y, CENTERS = normal(0, 6, 4), normal(1, 6, 4), normal(2, 3, 4)
MIX, TIMES, ALPHA_BAR = normal(3, 6).sigmoid(), tensor([0, 4, 2, 2, 1, 3]), torch.linspace(0.95, 0.05, 5)
ROTATION = torch.linalg.qr(normal(4, 4, 4, dtype=torch.float64)).Q


def seeded(module):
    for i, weight in enumerate(module.parameters()):
        weight.data = 0.5 * normal(100 + i, *weight.shape)
    return module


class Encoder(nn.Linear):
    def forward(self, x):
        return super().forward(x).chunk(2, dim=-1)


class Denoiser(nn.Linear):
    def forward(self, x, t):
        return super().forward(x).tanh() + t[:, None] / 4


def critic_module():
    return seeded(nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1, bias=False)))


def unchanged(x, t):
    return x


# k-means


def test_kmeans_j():
    check_objective(
        kmeans_j,
        CENTERS,
        X,
        reference=lambda centers, x: [min(math.dist(row, c) ** 2 for c in centers) for row in x],
        invariant={
            "shifting": lambda centers, x: (centers + 1e3, x + 1e3),
            "rotating": lambda centers, x: (centers @ ROTATION, x @ ROTATION),
            "relabelling": lambda centers, x: (centers.flip(0), x),
        },
    )


@pytest.mark.parametrize(("offset", "unit"), [(0, 1), (3e4, 1), (0, 1e-25), (1e20, 1e18)])
def test_nearest_center_at_any_offset_and_in_any_units(offset, unit):
    centers, x = offset + unit * normal(0, 7, 5), offset + unit * normal(1, 200, 5)
    wanted = (x.double()[:, None] - centers.double()).square().sum(2).argmin(1)
    assert torch.equal(nearest_center(centers, x), wanted)


def test_distances_do_not_cancel_at_an_offset():
    x = torch.arange(30.0)[:, None] + 30000
    assert kmeans_j(x[:1], x).sqrt().tolist() == list(range(30))


@pytest.mark.parametrize(("center", "row"), [(10, 30), (30, 10)])
def test_unsigned_integers_do_not_wrap(center, row):
    assert kmeans_j(tensor([[center]], dtype=torch.uint8), tensor([[row]], dtype=torch.uint8)).item() == 400


def test_a_center_is_pulled_only_by_its_own_rows():
    centers = nn.Parameter(tensor([[0.0], [10.0], [99.0]]))
    kmeans_j(centers, tensor([[0.0], [1.0], [13.0]])).sum().backward()
    assert centers.grad.flatten().tolist() == [-2, -6, 0]


# The EM bound


def test_em_bound():
    check_objective(
        em_bound,
        X,
        Y.softmax(1),
        reference=lambda log_joint, q: (q * log_joint).sum(1).numpy() + special.entr(q.numpy()).sum(1),
        invariant={"relabelling": lambda log_joint, q: (log_joint.flip(1), q.flip(1))},
    )


def test_the_bound_is_the_log_likelihood_at_the_posterior_and_lower_by_the_kl_elsewhere():
    x = normal(0, 20, 1).double().numpy()
    joint = np.array([0.2, 0.3, 0.5]) * stats.norm.pdf(x, [-1, 0, 2], [0.5, 1, 2])
    evidence, posterior = tensor(np.log(joint.sum(1))), joint / joint.sum(1, keepdims=True)
    assert_close(em_bound(tensor(joint).log(), tensor(posterior)), evidence, rtol=1e-12, atol=0)
    for q in normal(1, 20, 3).double().softmax(1), torch.eye(3).double()[posterior.argmax(1)]:
        gap = evidence - em_bound(tensor(joint).log(), q)
        assert (gap > 0).all()
        assert_close(gap, tensor(stats.entropy(q.numpy(), posterior, axis=1)), rtol=1e-9, atol=1e-12)


def test_impossible_states_count_only_if_q_uses_them():
    log_joint = tensor([[-2.0, -math.inf]], requires_grad=True)
    q = tensor([[1.0, 0.0]], requires_grad=True)
    value = em_bound(log_joint, q)
    value.backward()
    assert (value.item(), log_joint.grad.tolist()) == (-2, [[1, 0]])
    assert q.grad.isfinite().all()
    assert em_bound(log_joint, tensor([[0.5, 0.5]])).item() == -math.inf


# The ELBO


def normal_kl(mean, log_variance):
    q = torch.distributions.Normal(mean, (log_variance / 2).exp())
    return torch.distributions.kl_divergence(q, torch.distributions.Normal(0.0, 1.0)).flatten(1).sum(1)


DISTRIBUTIONS = {
    "bernoulli": lambda output: torch.distributions.Bernoulli(logits=output, validate_args=False),
    "gaussian": lambda output: torch.distributions.Normal(output, 1.0),
}


def test_gaussian_kl():
    mean, log_variance = X.view(6, 2, 2), Y.view(6, 2, 2)
    check_objective(gaussian_kl, mean, log_variance, reference=normal_kl, invariant={"mirroring": lambda m, v: (-m, v)})
    assert gaussian_kl(torch.zeros(1, 3), torch.zeros(1, 3)).item() == 0


def test_kl_does_not_overflow_in_half_precision():
    assert gaussian_kl(tensor([[0.0]]).half(), tensor([[12.0]]).half()).item() == pytest.approx(81370.9, abs=0.05)


@pytest.mark.parametrize("likelihood", DISTRIBUTIONS)
def test_log_likelihood(likelihood):
    check_objective(
        log_likelihood,
        X.view(6, 2, 2),
        Y.view(6, 2, 2).sigmoid(),
        likelihood,
        reference=lambda output, x, name: DISTRIBUTIONS[name](output).log_prob(x).sum((1, 2)),
    )


def test_a_likelihood_of_your_own_may_be_per_feature_or_per_row():
    wanted = -(X - Y).abs().sum(1)
    assert_close(log_likelihood(X, Y, lambda output, x: -(output - x).abs()), wanted)
    assert_close(log_likelihood(X, Y, lambda output, x: -(output - x).abs().sum(1)), wanted)
    half = torch.full((1, 100), -1000.0).half()
    assert log_likelihood(half, half, lambda output, x: output).item() == -1e5


def test_likelihoods_of_integer_pixels():
    ten, thirty = tensor([[10]], dtype=torch.uint8), tensor([[30]], dtype=torch.uint8)
    assert log_likelihood(thirty, ten, "gaussian").item() == pytest.approx(-200 - 0.5 * math.log(2 * math.pi))
    assert log_likelihood(tensor([[1e4, 1e4]]), tensor([[True, False]]), "bernoulli").item() == -1e4


@pytest.mark.parametrize("likelihood", DISTRIBUTIONS)
def test_elbo(likelihood):
    def objective(encode, decode, x, noise, beta):
        return elbo(encode, decode, x, noise, likelihood=likelihood, beta=beta)

    def parts(encode, decode, x, noise, beta):
        mean, log_variance = encode(x)
        reconstruction = DISTRIBUTIONS[likelihood](decode(mean + log_variance.exp().sqrt() * noise)).log_prob(x).sum(1)
        kl = normal_kl(mean, log_variance)
        return reconstruction - beta * kl, reconstruction, kl

    inputs = seeded(Encoder(4, 4)), seeded(nn.Linear(2, 4)), X.sigmoid(), Y[:, :2], tensor(2.5)
    check_objective(objective, *inputs, reference=parts)
    assert_close(objective(*inputs), parts(*inputs))


def test_the_elbo_is_the_evidence_at_the_exact_posterior():
    """With z ~ N(0, 1) and x = 2z + N(0, 1), x is N(0, 5) and z given x is N(0.4x, 0.2)."""
    x = normal(0, 5, 1, dtype=torch.float64)

    def expected(slope, variance):
        def encode(x):
            return slope * x, torch.full_like(x, math.log(variance))

        # The reconstruction is quadratic in the noise, so its mean at ±1 is its expectation.
        return sum(elbo(encode, lambda z: 2 * z, x, 0 * x + e, likelihood="gaussian")[0] for e in (1, -1)) / 2

    evidence = tensor(stats.norm.logpdf(x[:, 0], scale=math.sqrt(5)))
    assert_close(expected(0.4, 0.2), evidence, rtol=1e-12, atol=0)
    assert (expected(0.5, 0.2) < evidence).all()
    assert (expected(0.4, 0.3) < evidence).all()


# NT-Xent


def naive_nt_xent(z1, z2, temperature):
    z, n = [*z1, *z2], len(z1)

    def score(i, j):
        return math.exp(z[i] @ z[j] / (z[i].norm() * z[j].norm() * temperature))

    def pair(i, j):
        return -math.log(score(i, j) / sum(score(i, k) for k in range(2 * n) if k != i))

    return [(pair(i, i + n) + pair(i + n, i)) / 2 for i in range(n)]


def test_nt_xent():
    invariant = {
        "swapping the views": lambda z1, z2, temperature: (z2, z1, temperature),
        "rescaling rows": lambda z1, z2, temperature: (z1 * MIX[:, None] * 1e-200, z2 * 1e200, temperature),
        "rotating": lambda z1, z2, temperature: (z1 @ ROTATION, z2 @ ROTATION, temperature),
    }
    check_objective(nt_xent, X, Y, tensor(0.3), reference=naive_nt_xent, invariant=invariant, coupled=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.uint8])
def test_nt_xent_with_a_zero_row_in_a_narrow_dtype(dtype):
    z = tensor([[0, 0], [1, 0]], dtype=dtype)
    assert nt_xent(z, z, 0.5).mean().item() == pytest.approx(0.6691, abs=5e-5)


def test_nt_xent_of_collapsed_and_of_perfect_codes():
    assert_close(nt_xent(torch.ones(4, 3), torch.ones(4, 3), 0.1), torch.full((4,), math.log(7)))
    assert_close(nt_xent(torch.eye(4), torch.eye(4), 1e-3), torch.zeros(4))


# GANs


@pytest.mark.parametrize("shape", [(6,), (6, 1)])
def test_minimax(shape):
    def naive(real, fake):
        return (real.sigmoid().log() + (1 - fake.sigmoid()).log()).flatten()

    check_objective(minimax, X[:, 0].reshape(shape), Y[:, 0].reshape(shape), reference=naive)


def test_minimax_at_equilibrium_and_with_a_confident_critic():
    assert_close(minimax(tensor([0, 1e4, -1e4]), tensor([0, -1e4, 1e4])), tensor([-math.log(4), 0, -2e4]))


def test_gradient_penalty():
    def objective(weight, real, fake, mix):
        return gradient_penalty(lambda x: (weight * x.square()).sum((1, 2)), real, fake, mix)

    def closed_form(weight, real, fake, mix):
        return [((2 * weight * (m * r + (1 - m) * f)).norm() - 1) ** 2 for r, f, m in zip(real, fake, mix, strict=True)]

    check_objective(objective, CENTERS[0].view(2, 2), X.view(6, 2, 2), Y.view(6, 2, 2), MIX, reference=closed_form)


def test_the_penalty_reaches_a_modules_weights_as_autograd_would():
    critic = critic_module()
    point = torch.lerp(Y, X, MIX[:, None]).requires_grad_()
    (slopes,) = torch.autograd.grad(critic(point).sum(), point, create_graph=True)
    got, wanted = gradient_penalty(critic, X, Y, MIX), (slopes.norm(dim=1) - 1).square()
    assert_close(*((value, torch.autograd.grad(value.sum(), critic.parameters())) for value in (got, wanted)))


def test_the_penalty_at_a_zero_gradient():
    weight = nn.Parameter(torch.zeros(4))
    penalty = gradient_penalty(lambda x: x @ weight, X, Y, MIX)
    penalty.sum().backward()
    assert (penalty.tolist(), weight.grad.tolist()) == ([1] * 6, [0] * 4)


def test_the_penalty_with_uint8_pixels_and_with_a_half_precision_critic():
    ten, thirty = tensor([[10]], dtype=torch.uint8), tensor([[30]], dtype=torch.uint8)
    assert gradient_penalty(lambda x: x.square() / 2, ten, thirty, tensor([0.25])).item() == 24**2
    weight = tensor([300.0, 400.0, 0.0, 0.0]).half()
    assert gradient_penalty(lambda x: x @ weight, X.half(), Y.half(), MIX).tolist() == [499**2] * 6


# Denoising


@pytest.mark.parametrize("target", ["eps", "x0", "v"])
def test_noise_prediction(target):
    def naive(denoise, x0, t, alpha_bar, noise):
        values = []
        for row, time, eps in zip(x0, t, noise, strict=True):
            a, s = math.sqrt(alpha_bar[time]), math.sqrt(1 - alpha_bar[time])
            wanted = {"eps": eps, "x0": row, "v": a * eps - s * row}[target]
            values.append((denoise((a * row + s * eps)[None], time[None])[0] - wanted).square().sum().item())
        return values

    objective = partial(noise_prediction, target=target)
    check_objective(objective, seeded(Denoiser(4, 4)), X, TIMES, ALPHA_BAR, Y, reference=naive)


@pytest.mark.parametrize(
    ("alpha_bar", "target", "wanted"),
    [(0, "eps", 0), (0, "x0", 1), (0, "v", 25), (1, "eps", 1), (1, "x0", 0), (1, "v", 1)],
)
def test_no_signal_and_no_noise(alpha_bar, target, wanted):
    """The denoiser returns its input: the noise, 3, at ᾱ = 0, and the data, 2, at ᾱ = 1."""
    x0, schedule, noise = (tensor(v, requires_grad=True) for v in ([[2.0]], [float(alpha_bar)], [[3.0]]))
    loss = noise_prediction(unchanged, x0, tensor([0]), schedule, noise, target=target)
    assert loss.item() == wanted
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(loss, (x0, schedule, noise)))


def test_denoising_images_in_narrow_dtypes():
    pixels, noise = torch.full((2, 3, 4, 4), 200, dtype=torch.uint8), torch.zeros(2, 3, 4, 4)
    times, schedule = tensor([1, 1], dtype=torch.uint8), tensor([1, 0.25], dtype=torch.float64)
    for x0, dtype in (pixels, torch.float32), (pixels.half(), torch.float16):
        seen = []
        loss = noise_prediction(lambda x, t, s=seen: s.append(x.dtype) or x, x0, times, schedule, noise, target="x0")
        assert (loss.tolist(), loss.dtype, seen) == ([48 * 100**2] * 2, torch.float32, [dtype])


# All of them

MODULE_LOSSES = {
    "kmeans_j": (lambda: nn.Linear(4, 4), lambda net: kmeans_j(CENTERS, net(X))),
    "em_bound": (lambda: nn.Linear(4, 4), lambda net: -em_bound(Y, net(X).softmax(1))),
    "elbo": (
        lambda: nn.ModuleList([Encoder(4, 4), nn.Linear(2, 4)]),
        lambda nets: -elbo(*nets, X.sigmoid(), Y[:, :2], likelihood="bernoulli")[0],
    ),
    "nt_xent": (lambda: nn.Linear(4, 4), lambda net: nt_xent(net(X), net(X + 0.3 * Y), 0.5)),
    "minimax": (critic_module, lambda net: -minimax(net(X), net(Y))),
    "gradient_penalty": (critic_module, lambda net: gradient_penalty(net, X, Y, MIX)),
    "noise_prediction": (lambda: Denoiser(4, 4), lambda net: noise_prediction(net, X, TIMES, ALPHA_BAR, Y)),
}


@pytest.mark.parametrize("name", MODULE_LOSSES)
def test_backward_trains_a_plain_module(name):
    make, loss = MODULE_LOSSES[name]
    net, history = seeded(make()), []
    for _ in range(10):
        net.zero_grad()
        history.append(loss(net).mean())
        history[-1].backward()
        for weight in net.parameters():
            assert weight.grad.any()
            weight.data -= 0.01 * weight.grad
    assert (torch.stack(history).diff() < 0).all()


def test_checks_of_values_do_not_stop_tracing():
    def losses(x, t):
        return noise_prediction(unchanged, x, t, ALPHA_BAR, Y) + log_likelihood(Y, x.sigmoid(), "bernoulli")

    graph, constants, rebuild = trace(losses, X, TIMES)
    assert_close(rebuild(graph(*constants, -X, TIMES.flip(0))), losses(-X, TIMES.flip(0)))


def gaussian_elbo(encode=lambda x: (x, x), decode=lambda z: z, x=X, noise=Y, **options):
    return elbo(encode, decode, x, noise, **{"likelihood": "gaussian", **options})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kmeans_j(CENTERS[:, :1], X), "`centers` and `x` must be"),
        (lambda: kmeans_j(CENTERS[:, 0], X[:, 0]), "`centers` and `x` must be"),
        (lambda: em_bound(X, Y[:1]), "`q` is"),
        (lambda: gaussian_kl(X, Y[:, :1]), "`log_variance` is"),
        (lambda: gaussian_kl(X.numpy(), Y), "`mean` must be a tensor"),
        (lambda: log_likelihood(X, Y, "poisson"), "`likelihood` must be one of"),
        (lambda: log_likelihood(X, Y, "bernoulli"), r"needs values in \[0, 1\]"),
        (lambda: log_likelihood(X, torch.full((6, 4), 255, dtype=torch.uint8), "bernoulli"), "from 255 to 255"),
        (lambda: log_likelihood(X, Y, nn.functional.mse_loss), "`likelihood` must give a result for each of 6 rows"),
        (lambda: gaussian_elbo(noise=Y[:1]), "`noise` is"),
        (lambda: gaussian_elbo(decode=lambda z: z[:, :1]), "`output` is"),
        (lambda: gaussian_elbo(encode=lambda x: x, x=X[:2]), "`encode` must return"),
        (lambda: gaussian_elbo(beta=MIX[:, None]), "`beta` must be one number"),
        (lambda: nt_xent(X, Y[:5], 0.5), "`z2` is"),
        (lambda: nt_xent(X[0], Y[0], 0.5), r"must be \[rows, width\]"),
        (lambda: nt_xent(X, Y, 0), "`temperature` must be in"),
        (lambda: nt_xent(X, Y, MIX[:4]), "`temperature` must be one number"),
        (lambda: minimax(X[:, :1], Y[:, 0]), "`fake_logits` is"),
        (lambda: minimax(X, Y), "one logit per row"),
        (lambda: gradient_penalty(torch.sin, X, Y[:1], MIX), "`fake` is"),
        (lambda: gradient_penalty(torch.sin, X, Y, X), "`mix` must hold one number"),
        (lambda: gradient_penalty(torch.sin, X, Y, MIX[0]), "`mix` must hold one number"),
        (lambda: gradient_penalty(torch.mean, X, Y, MIX), "`critic` must give a result for each of 6 rows"),
        (lambda: noise_prediction(unchanged, X, TIMES, ALPHA_BAR, Y[:1]), "`noise` is"),
        (lambda: noise_prediction(unchanged, X, TIMES[:1], ALPHA_BAR, Y), "`t` must hold one integer"),
        (lambda: noise_prediction(unchanged, X, MIX, ALPHA_BAR, Y), "`t` must hold one integer"),
        (lambda: noise_prediction(unchanged, X, TIMES - 1, ALPHA_BAR, Y), "from 0 to 4, but spans .-1, 3."),
        (lambda: noise_prediction(unchanged, X, TIMES + 1, ALPHA_BAR, Y), "from 0 to 4, but spans .1, 5."),
        (lambda: noise_prediction(unchanged, X, TIMES, ALPHA_BAR[None], Y), "`alpha_bar` must hold one number"),
        (lambda: noise_prediction(lambda x, t: x[:, :1], X, TIMES, ALPHA_BAR, Y), "`prediction` is"),
        (lambda: noise_prediction(unchanged, X, TIMES, ALPHA_BAR, Y, target="noise"), "`target` must be one of"),
    ],
)
def test_bad_input_is_refused_by_name(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_a_nan_run_raises_nothing_and_spoils_no_other():
    def losses(x):
        return [kmeans_j(x[:3], Y), nt_xent(x, Y, 0.5), log_likelihood(Y, x.sigmoid(), "bernoulli")]

    both = torch.func.vmap(losses)(torch.stack([X * math.nan, X]))
    assert all(values[0].isnan().all() for values in both)
    assert_close(fu.tree.take(both, 1), losses(X))


def test_weights_that_do_not_sum_to_one_still_give_a_bound_and_logits_are_refused():
    assert_close(em_bound(X, 0.3 * X.softmax(1)), X.logsumexp(1))
    with pytest.raises(ValueError, match="`q` has some from"):
        em_bound(X, X.log_softmax(1))


@pytest.mark.parametrize("alpha_bar", [[1.5, 0.5], [0.5, -0.1]])
def test_a_schedule_outside_the_unit_interval_is_refused(alpha_bar):
    with pytest.raises(ValueError, match=r"`alpha_bar` must be in \[0, 1\]"):
        fu.objectives.noise_prediction(lambda x, t: x, X, torch.zeros(len(X)).long(), tensor(alpha_bar), Y)


@pytest.mark.parametrize(
    "penalty",
    [
        lambda net: fu.objectives.gradient_penalty(net, X, Y, torch.full((len(X),), 0.5)),
        lambda net: fu.objectives.r1_penalty(net, X),
        lambda net: fu.objectives.contraction(net, X),
    ],
)
def test_slopes_of_a_net_that_couples_rows_are_refused(penalty):
    norm = nn.BatchNorm1d(4, track_running_stats=False)
    with pytest.raises(ValueError, match="couples the rows"):
        penalty(lambda x: norm(x).tanh().sum(1))
    norm = nn.BatchNorm1d(4).eval()
    assert penalty(lambda x: norm(x).tanh().sum(1, keepdim=True)).shape == (len(X),)
