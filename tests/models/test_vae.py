import itertools
import math

import pytest
import torch
from torch.distributions import MultivariateNormal

import fnunsup as fu
from fnunsup.models import vae
from tests.helpers import assert_close, assert_equal, normal, run_script
from tests.memory import largest_tensor

KEY = fu.random.key(0)


@pytest.mark.slow
def test_a_linear_model_reaches_the_exact_log_likelihood():
    """Its best ELBO is the likelihood of probabilistic PCA with unit noise."""
    x = normal(0, 400, 3) * torch.tensor([3.0, 1, 1]) + 1
    variances, axes = torch.linalg.eigh(torch.cov(x.T, correction=0))
    covariance = torch.eye(3) + (variances[-1] - 1) * torch.outer(axes[:, -1], axes[:, -1])
    exact = MultivariateNormal(x.mean(0), covariance).log_prob(x).mean()
    algorithm = vae.algorithm(vae.mlp(3, [], 1, likelihood="gaussian"), fu.optim.adam(fu.optim.cosine(0.1, 300)))
    run = fu.fit(KEY, algorithm, x, steps=300, every=300, held_out=x.repeat(50, 1), progress=False)
    assert run.final("val/elbo") == pytest.approx(exact.item(), abs=0.03)


def test_annealing_weights_the_loss_and_leaves_the_reported_elbo_alone():
    def make(anneal):
        return vae.algorithm(vae.mlp(4, [8], 2), fu.optim.adam(), beta=2.0, anneal=anneal)

    runs = fu.sweep(make, normal(0, 30, 4).sigmoid(), seeds=1, grid={"anneal": [0, 4]}, steps=6, progress=False)
    for run, weights in zip(runs, [[2.0] * 6, [0, 0.5, 1, 1.5, 2, 2]], strict=True):
        reconstruction, kl = run.history["reconstruction"], run.history["kl"]
        torch.testing.assert_close(run.history["loss"], torch.tensor(weights) * kl - reconstruction)
        torch.testing.assert_close(run.history["elbo"], reconstruction - kl)


def test_the_networks_state_is_carried_in_training_and_evaluation_has_no_dropout():
    counter = fu.nn.Net(
        lambda key: {"buffers": torch.tensor(0)},
        lambda params, x, key=None: x,
        lambda params, x, key: (x, {"buffers": params["buffers"] + 1}),
    )
    plain, x = vae.mlp(4, [8], 2), normal(0, 30, 4).sigmoid()
    model = vae.Model(*(fu.nn.sequential(net, fu.nn.dropout(0.5), counter) for net in plain[:2]), 2)
    encoder, decoder = params = fu.fit(KEY, vae.algorithm(model, fu.optim.adam()), x, steps=3, progress=False).params
    assert encoder[2]["buffers"] == decoder[2]["buffers"] == 3
    torch.testing.assert_close(
        vae.evaluate(model, params, KEY, x), vae.evaluate(plain, vae.Params(encoder[0], decoder[0]), KEY, x)
    )


def test_samples_and_codes():
    model = vae.mlp(4, [8], 2)
    params = vae.init(model, KEY)
    samples = vae.sample(model, params, KEY, 5)
    torch.testing.assert_close(samples, model.decoder.apply(params.decoder, fu.random.normal(KEY, (5, 2))).sigmoid())
    code = torch.cat(vae.encode(model, params, samples.double().numpy()), 1)
    torch.testing.assert_close(code, model.encoder.apply(params.encoder, samples))


def linear_gaussian(std=0.5, classes=0, looseness=0.0):
    """x = z·W + bias + class offset + std·noise, with the exact posterior as its encoder, and log p(x)."""
    weight, bias, offsets = torch.tensor([[2.0, 1, 0], [0, 0, 1]]), torch.tensor([1.0, -1, 0]), normal(5, classes, 3)
    variances = 1 / (1 + weight.square().sum(1) / std**2)  # the rows of W are orthogonal
    gain = torch.cat([weight.T * variances / std**2, torch.zeros(3, 2)], 1)
    shift = torch.cat([torch.zeros(2), variances.log() + looseness]) - bias @ gain
    encoder = [{"weight": torch.cat([gain, -offsets @ gain]), "bias": shift}]
    params = vae.Params(encoder, [{"weight": torch.cat([weight, offsets]), "bias": bias}])

    def exact(x, labels=None):
        mean = bias + (offsets[labels] if classes else 0)
        return MultivariateNormal(mean, weight.T @ weight + std**2 * torch.eye(3)).log_prob(x).double()

    return vae.mlp(3, [], 2, likelihood="gaussian", std=std, classes=classes), params, exact


@pytest.mark.parametrize(("samples", "labels"), [(1, None), (7, None), (7, torch.tensor([0, 1, 1, 0, 1]))])
def test_at_the_exact_posterior_the_bound_meets_the_log_likelihood(samples, labels):
    model, params, exact = linear_gaussian(classes=0 if labels is None else 2)
    x = normal(0, 5, 3)
    assert_close(vae.log_prob(model, params, KEY, x.numpy(), labels, samples=samples, chunk=15), exact(x, labels))
    if samples > 1:
        batch = x if labels is None else (x, labels)
        assert_close(vae.evaluate(model, params, KEY, batch, samples=samples)["bound"].double(), exact(x, labels))
        assert_close(-vae.loss(model, params, KEY, batch, samples=samples)[0].double(), exact(x, labels))


def test_with_a_loose_posterior_the_estimate_rises_from_the_elbo_to_the_log_likelihood():
    model, params, exact = linear_gaussian(looseness=1.0)
    x = normal(0, 1000, 3)
    gaps = [(exact(x) - vae.log_prob(model, params, KEY, x, samples=k, chunk=10**5)).mean() for k in (1, 4, 200)]
    assert gaps[0] == pytest.approx(math.e - 2, abs=0.15)  # the KL from q to the posterior
    assert 0.03 < gaps[1] < 0.3
    assert gaps[2] == pytest.approx(0, abs=0.01)


def test_the_chunk_bounds_the_memory_of_log_prob_and_changes_no_result():
    model, x = vae.mlp(50, [], 2), normal(0, 3, 50).sigmoid()
    params = vae.init(model, KEY)
    chunked, largest = largest_tensor(lambda: vae.log_prob(model, params, KEY, x, samples=50, chunk=20))
    assert largest <= 20 * 50
    assert_close(chunked, vae.log_prob(model, params, KEY, x, samples=50), rtol=1e-6)


@pytest.mark.parametrize(
    ("model", "values", "shape"),
    [
        (vae.mlp(2, [4], 1), 2, (2,)),
        (vae.mlp(2, [4], 1, likelihood="categorical", categories=3), 3, (2,)),
        (vae.cnn((2, 2), [2], 1, likelihood="categorical", categories=2), 2, (2, 2)),
    ],
)
def test_the_probabilities_of_all_discrete_rows_sum_to_one_and_are_the_frequencies_of_draws(model, values, shape):
    params = vae.init(model, KEY)
    params = vae.Params(fu.tree.map(torch.zeros_like, params.encoder), fu.tree.map(lambda p: 2 * p, params.decoder))
    rows = torch.tensor(list(itertools.product(range(values), repeat=math.prod(shape))))
    probabilities = vae.log_prob(model, params, KEY, rows.view(-1, *shape), samples=2000).exp()
    assert probabilities.sum() == pytest.approx(1, abs=0.03)
    draws = vae.sample(model, params, KEY, 10000, draw=True).flatten(1)
    assert_close((draws[:, None] == rows).all(2).double().mean(0), probabilities, atol=0.025)


def test_gaussian_draws_have_the_models_density():
    model, params, exact = linear_gaussian(classes=2)
    entropy = 1.5 * math.log(2 * math.pi * math.e) + 0.5 * math.log(5.25 * 1.25 * 0.25)
    assert -exact(vae.sample(model, params, KEY, 5000, 1, draw=True), 1).mean() == pytest.approx(entropy, abs=0.06)


def passing_on(scales):
    """The code is x·scales with unit variance, and the decoder gives the code back."""
    encoder = fu.nn.activation(lambda x: torch.cat([x * torch.tensor(scales), 0 * x], 1))
    return vae.Model(encoder, fu.nn.activation(lambda z: z), len(scales), "gaussian"), vae.Params({}, {})


def test_usage_tells_a_collapsed_dimension_even_if_it_has_a_kl():
    x = torch.tensor([[1.0, 1, 30000], [-1, -1, 30000]]).repeat(1500, 1)
    kl, variance, active = vae.usage(*passing_on([2, 0.05, 1e-4]), x)
    assert_close((kl.float(), variance.float()), (torch.tensor([2, 0.00125, 4.5]), torch.tensor([4, 0.0025, 0])))
    assert active == 1


def test_active_units_are_measured_on_the_whole_held_out_set():
    """A batch of one row has no variance."""
    model, params, _ = linear_gaussian()
    algorithm, x = vae.algorithm(model, fu.optim.sgd(0.0), active_units=True), normal(0, 8, 3)
    run = fu.fit(KEY, algorithm, x, held_out=x, params=params, steps=1, batch_size=1, progress=False)
    assert run.final("val/active_units") == 2


def test_interpolation_and_traversal():
    model, params = passing_on([1, 2])
    start, end = torch.tensor([[0.0, 1]]), torch.tensor([[4.0, 3]])
    assert vae.interpolate(model, params, start, end, steps=3).tolist() == [[[0, 2], [2, 4], [4, 6]]]
    assert vae.traverse(model, params, end, values=[-1, 1]).tolist() == [[[[-1, 6], [1, 6]], [[4, -1], [4, 1]]]]


def test_each_path_keeps_the_condition_of_its_row():
    model, x, labels = vae.cnn((1, 4, 4), [2, 3], 2, classes=2), normal(0, 2, 1, 4, 4).sigmoid(), torch.tensor([1, 0])
    params = vae.init(model, KEY)
    mean = vae.encode(model, params, x, labels)[0]
    assert_close(vae.interpolate(model, params, x, x.flip(0), labels)[:, 0], vae.decode(model, params, mean, labels))
    wanted = vae.decode(model, params, mean * torch.tensor([1, 0]), labels)
    assert_close(vae.traverse(model, params, x, labels, dimensions=[1])[:, 0, 3], wanted)


def test_free_bits_change_the_loss_and_leave_the_reported_kl_alone():
    def make(free_bits):
        return vae.algorithm(vae.mlp(4, [], 2), fu.optim.sgd(0.0), beta=2.0, free_bits=free_bits)

    runs = fu.sweep(make, normal(0, 30, 4).sigmoid(), seeds=1, grid={"free_bits": [0, 5]}, steps=1, progress=False)
    assert runs[0].final("kl") == runs[1].final("kl")
    paid = [run.final("loss") + run.final("reconstruction") for run in runs]
    assert paid == pytest.approx([2 * runs[0].final("kl"), 2 * 2 * 5], abs=1e-4)


def test_dynamic_binarisation_draws_anew_at_each_step_after_scaling():
    model = vae.mlp(400, [], 1, likelihood=lambda output, x: x.square() + 0 * output, divide_by=200)
    algorithm = vae.algorithm(model, fu.optim.sgd(0.0), augment=fu.random.bernoulli)
    x = torch.full((4, 400), 50, dtype=torch.uint8)
    run = fu.fit(KEY, algorithm, x, held_out=x, steps=3, progress=False)
    assert len(run.history["reconstruction"].unique()) == 3
    assert run.history["reconstruction"].mean() == pytest.approx(100, abs=8)
    assert run.final("val/reconstruction") == 25


@pytest.mark.parametrize("classes", [0, 2])
def test_the_encoder_starts_from_a_trained_net_which_can_stay_frozen(classes):
    net, x = fu.nn.mlp([4, 5, 3]), normal(0, 8, 4).sigmoid()
    trained = net.init(fu.random.key(7))
    model = vae.with_encoder(vae.mlp(4, [], 2, classes=classes), net, trained, 3)
    data = (x, torch.arange(8) % 2) if classes else x

    def make(wrt):
        return vae.algorithm(model, fu.optim.sgd(0.1), wrt=wrt)

    frozen, tuned = fu.sweep(make, data, seeds=1, static={"wrt": [("encoder/1", "decoder"), None]}, steps=1)
    assert_equal(frozen.params.encoder[0], trained)
    assert_close(frozen.params.encoder[1], tuned.params.encoder[1])
    assert not tuned.params.encoder[0][0]["weight"].equal(trained[0]["weight"])


def train(model, x=None, **options):
    x = torch.zeros(4, 2) if x is None else x
    return fu.fit(KEY, vae.algorithm(model, fu.optim.sgd(0.1), **options), x, steps=1, progress=False)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vae.mlp(2, [], 1, likelihood="categorical"), "`categories` must be at least 2"),
        (lambda: vae.mlp(2, [], 1, categories=3), "`categories` needs likelihood='categorical'"),
        (lambda: vae.mlp(2, [], 1, std=0.1), "`std` needs likelihood='gaussian'"),
        (lambda: vae.cnn((28, 28, 1, 1), [4], 1), "`shape` is that of one row"),
        (lambda: vae.cnn((1, 28, 28), [4, 4, 4], 1), r"8 must divide \(28, 28\)"),
        (lambda: train(vae.mlp(2, [], 1), torch.full((4, 2), 255)), "divide_by=255"),
        (lambda: train(vae.mlp(2, [], 1, likelihood="categorical", categories=2), torch.eye(2) / 2), "`data` has oth"),
        (lambda: train(vae.mlp(2, [], 1)._replace(latent=2)), r"the encoder must give \[rows, 4\]"),
        (lambda: train(vae.mlp(2, [], 1), free_bits=1, samples=2), "`free_bits` needs samples=1"),
        (lambda: vae.traverse(*passing_on([1, 1]), torch.eye(2), dimensions=[2]), "`dimensions` must list"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.slow
def test_the_likelihood_script(tmp_path, fashion_folder):
    metrics = run_script("vae_likelihood.py", tmp_path, "--quick", "--data", fashion_folder)
    assert metrics["test_log_likelihood"] > metrics["test_elbo"] > metrics["independent_pixels_log_likelihood"]
