import functools

import pandas as pd
import pytest
import torch

import fnunsup as fu
from fnunsup.models import diffusion, latent_diffusion, noise_schedules, samplers, vae
from tests.helpers import assert_close, assert_equal, normal, run_script
from tests.models.exact_denoisers import PLANE

KEY, ADAM = fu.random.key(0), fu.optim.adam(1e-2)
Y = fu.random.categorical(KEY, PLANE.weights.log(), 2000)
X = (PLANE.means[Y] + PLANE.deviations[Y, None] * normal(1, 2000, 2)).float()


def fit(model, data, steps=5, make=diffusion.algorithm, optimizer=ADAM, **options):
    return fu.fit(KEY, make(model, optimizer, **options), data, steps=steps, batch_size=128, progress=False).params


@functools.cache
def trained(target, classes=0):
    model = diffusion.mlp(2, [32, 32], target=target, classes=classes, embedding=16)
    optimizer = fu.optim.adam(fu.optim.cosine(2e-2, 400))
    return model, fit(model, (X, Y) if classes else X, 400, optimizer=optimizer)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "limit"), [("v", 0.08), ("eps", 0.08), ("flow", 0.08), ("x0", 0.13)])
def test_the_defaults_learn_a_mixture(target, limit):
    """The loss of x0 is least at low noise, so it is the slowest to learn a component's width."""
    gaussian = X.mean(0) + normal(2, 2000, 2) @ torch.linalg.cholesky(X.T.cov()).T
    assert PLANE.distance(diffusion.sample(*trained(target), KEY, 2000)) < limit < 0.2 < PLANE.distance(gaussian)


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["ddim", "ddpm", "dpm_solver"])
def test_predicting_the_noise_does_not_blow_up_without_clipping(sampler):
    x = diffusion.sample(*trained("eps"), KEY, 1000, sampler=sampler, steps=50, clip=False)
    assert x.abs().max() < 2 * X.abs().max()
    assert PLANE.distance(x) < 0.15


def test_classes_and_guidance():
    model, params = trained("v", 3)
    for label in range(3):
        x = diffusion.sample(model, params, KEY, 500, label)
        assert (x.mean(0) - PLANE.means[label]).abs().max() < 0.1
        assert x.std(0).tolist() == pytest.approx([PLANE.deviations[label].item()] * 2, rel=0.2)
    assert PLANE.distance(diffusion.sample(model, params, KEY, 2000, guidance=0)) < 0.15
    x = normal(2, 5, 2)
    none, plain, strong = (
        diffusion.denoiser(model, params, 1, guidance=w)(x, torch.full((5,), 600)) for w in (0, 1, 3)
    )
    assert_close(strong, 3 * plain - 2 * none)


@pytest.mark.slow
def test_a_vector_of_zeros_is_a_condition_and_not_the_lack_of_one():
    condition = (Y == 0).float()[:, None]
    model = diffusion.mlp(1, [16], condition_size=1, embedding=16)
    params = fit(model, (4 * condition + 0.3 * normal(2, 2000, 1), condition), 200, condition_dropout=0.3)
    assert (diffusion.sample(model, params, KEY, 300, [0.0]) > 2).float().mean() < 0.02
    assert 0.3 < (diffusion.sample(model, params, KEY, 300, guidance=0) > 2).float().mean() < 0.7


def test_the_average_forgets_the_start_and_then_decays_as_asked():
    algorithm = diffusion.algorithm(diffusion.mlp(2, [4]), ADAM, average=0.2)
    state, mean = algorithm.init(KEY, X), 0
    for i, decay in enumerate([0, 1 / 10, 2 / 11, 0.2, 0.2]):
        state, _ = algorithm.step(fu.random.key(i), state, X[:16])
        mean = decay * mean + (1 - decay) * state.params.net["output"]["bias"]
        assert_close(state.params.average["output"]["bias"], mean, atol=1e-8)
    model, params = diffusion.mlp(2, [4]), state.params
    latest = diffusion.sample(model, params, KEY, 4, averaged=False)
    assert_equal(latest, diffusion.sample(model, params._replace(average=params.net), KEY, 4))
    assert not torch.equal(latest, diffusion.sample(model, params, KEY, 4))


@pytest.mark.parametrize(("target", "power"), [("eps", 0), ("x0", 1)])
def test_the_loss_of_a_net_that_gives_zero_is_its_mean_weight(target, power):
    schedule = torch.tensor([0.9, 0.5, 0.2])
    model, snr = diffusion.mlp(2, [4], schedule=schedule, target=target), schedule / (1 - schedule)
    params, rows = diffusion.init(model, KEY, X), X.repeat(10, 1)
    wanted = 2 * (snr.clamp(max=2) * snr ** (power - 1)).mean().item()
    assert diffusion.loss(model, params, KEY, rows, min_snr=2)[0].mean().item() == pytest.approx(wanted, rel=0.03)
    assert diffusion.evaluate(model, params, KEY, rows)["loss"].mean().item() == pytest.approx(2, rel=0.03)


@pytest.mark.parametrize("target", ["v", "x0"])
def test_min_snr_trains_the_time_without_signal(target):
    model = diffusion.mlp(2, [4], schedule=torch.tensor([0.5, 0.0]), target=target)
    params = diffusion.init(model, KEY, X)
    weights = diffusion.loss(model, params, KEY, X, min_snr=0.1)[0] / diffusion.loss(model, params, KEY, X)[0]
    assert weights.max().item() == 1 and (weights == 1).float().mean().item() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("units", [lambda x: x, lambda x: (255 * x).byte(), lambda x: 1 - 2 * x])
def test_nearly_constant_pixels_are_not_magnified_even_in_new_rows(units):
    x = fu.data.digits().x
    params = diffusion.init(diffusion.mlp(64, [4]), KEY, units(x[:500]))
    z = diffusion.standardize(params, units(torch.cat([x, torch.ones(1, 64)])))
    assert z.abs().max() <= 8
    busy = x[:500].std(0) > 0.2
    assert_close(z[:500, busy].std(0, correction=0), torch.ones(int(busy.sum())))
    assert_close(diffusion.restore(params, z[:500]), units(x[:500]).float(), atol=1e-4)
    assert (diffusion.restore(params, z[-1:])[0, 0] == units(x)[0, 0]).all()  # a pixel that was constant


@pytest.mark.parametrize("sign", [1, -1])
def test_dequantised_pixels_are_not_magnified(sign):
    x = sign * (255 * fu.data.digits().x + fu.random.uniform(KEY, (1797, 64))) / 256
    assert diffusion.standardize(diffusion.init(diffusion.mlp(64, [4]), KEY, x[:500]), x).abs().max() < 12


@pytest.mark.parametrize("others", [normal(0, 1000, 30), (normal(0, 1000, 30) > 0).float(), fu.data.digits().x[:1000]])
def test_columns_in_small_units_keep_their_own(others):
    noise = normal(1, 1000)
    small = 1e-4 * torch.stack([noise, (2 * noise).exp(), (noise > 2.5).float()], 1)
    x = torch.cat([small, others], 1)
    z = diffusion.standardize(diffusion.init(diffusion.mlp(x.shape[1], [4]), KEY, x), x)
    assert_close(z[:, :2].std(0, correction=0), torch.ones(2))
    assert (z[:, 2].max() - z[:, 2].min()).item() == pytest.approx(8)  # a rare flag


def test_units_offsets_and_constant_columns_change_nothing():
    model, data = diffusion.mlp(3, [8]), torch.cat([X.double(), torch.zeros(2000, 1)], 1)
    scale, offset = torch.tensor([1e-6, 50, 1]).double(), torch.tensor([0, 1e4, 0.1]).double()
    plain = diffusion.sample(model, fit(model, data), KEY, 50)
    moved = diffusion.sample(model, fit(model, pd.DataFrame((data * scale + offset).numpy())), KEY, 50)
    assert_close(((moved - offset) / scale).float(), plain, atol=1e-3)
    assert (moved[:, 2] == torch.tensor(0.1)).all()


def test_uint8_images_are_scaled_by_channel_and_samples_stay_in_range():
    images = fu.random.randint(KEY, (128, 2, 3, 3), 10, torch.tensor([256, 20]).view(2, 1, 1)).to(torch.uint8)
    model = diffusion.unet((2, 3, 3), [4], embedding=4)
    params = fit(model, images.numpy(), 2)
    z = diffusion.standardize(params, images)
    assert_close([z.mean((0, 2, 3)), z.std((0, 2, 3), correction=0)], [torch.zeros(2), torch.ones(2)])
    assert_close(diffusion.restore(params, z), images.float())
    x = diffusion.sample(model, params, KEY, 100, steps=20)
    assert (x.shape, x.amin((0, 2, 3)).tolist(), x.amax((0, 2, 3)).tolist()) == ((100, 2, 3, 3), [10, 10], [255, 19])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_precisions(dtype):
    model = diffusion.mlp(2, [8], dtype=dtype)
    params, wide = fit(model, X), torch.promote_types(dtype, torch.float32)
    assert params.average["output"]["weight"].dtype == wide
    usual = diffusion.mlp(2, [8])
    wanted = diffusion.sample(usual, fit(usual, X), KEY, 50).to(wide)
    assert_close(diffusion.sample(model, params, KEY, 50), wanted, atol=0.05 if dtype == torch.bfloat16 else 1e-3)


@pytest.mark.parametrize(("target", "sampler"), [("v", "ddpm"), ("v", samplers.dpm_solver), ("flow", "euler")])
def test_sampling_batches_over_seeds(target, sampler):
    model = diffusion.mlp(2, [8], target=target, classes=3)
    runs = fu.sweep(lambda: diffusion.algorithm(model, ADAM), (X, Y), seeds=2, steps=3, batch_size=16, progress=False)

    def sample(params, key):
        return diffusion.sample(model, params, key, 7, Y[:7], sampler=sampler, steps=4, guidance=2)

    keys = fu.random.split(KEY)
    batched = torch.func.vmap(sample)(fu.tree.stack([run.params for run in runs]), keys)
    assert_close(batched, torch.stack([sample(run.params, key) for run, key in zip(runs, keys, strict=True)]))


@pytest.mark.parametrize("guidance", [0, 1, 2])
def test_the_denoiser_gives_many_rows_what_it_gives_a_few(guidance):
    model = diffusion.mlp(2, [8], classes=3)
    params = fit(model, (X, Y))
    x, t, y = normal(0, 5000, 2), torch.arange(5000) % 1000, torch.arange(5000) % 3  # three blocks, the last one short

    def denoised(rows):
        return diffusion.denoiser(model, params, y[rows], guidance=guidance)(x[rows], t[rows])

    assert denoised(slice(None)).std() > 0
    assert_close(denoised(slice(None)), torch.cat([denoised(rows) for rows in torch.arange(5000).split(1000)]))


def test_saved_params_give_the_same_samples(tmp_path):
    model = diffusion.mlp(2, [4])
    params = fit(model, X)
    fu.save(tmp_path / "params.safetensors", params)
    loaded = fu.load(tmp_path / "params.safetensors")
    assert_equal(diffusion.sample(model, loaded, KEY, 5), diffusion.sample(model, params, KEY, 5))


# Latent diffusion


@pytest.mark.slow
def test_latent_diffusion_recovers_data_on_a_plane_whatever_the_scale_of_the_codes():
    basis, (prior, params) = torch.linalg.qr(normal(3, 5, 2)).Q.T, trained("v")
    model = latent_diffusion.Model(lambda x: 100 * x @ basis.T + 7, lambda z: (z - 7) / 100 @ basis, prior)
    fresh = latent_diffusion.algorithm(model, ADAM).init(KEY, X @ basis).params
    x = latent_diffusion.sample(model, params._replace(buffers=fresh.buffers), KEY, 3000)
    assert x.shape == (3000, 5)
    assert PLANE.distance(x @ basis.T) < 0.08


def test_encoding_once_is_encoding_each_batch():
    autoencoder = vae.mlp(2, [4], 3, likelihood="gaussian")
    weights = vae.init(autoencoder, KEY)
    encode, decode = (functools.partial(fn, autoencoder, weights) for fn in (vae.encode, vae.decode))
    model = latent_diffusion.Model(encode, decode, diffusion.mlp(3, [8], classes=3))
    codes = latent_diffusion.encode(model, (X.numpy(), Y.numpy()))
    assert_close(codes, (encode(X)[0], Y))
    params = fit(model, (X, Y), make=latent_diffusion.algorithm)
    assert_close(params, fit(model.prior, codes))
    assert_close(
        latent_diffusion.evaluate(model, params, KEY, (X, Y)), diffusion.evaluate(model.prior, params, KEY, codes)
    )


def test_a_conditional_autoencoder_gets_the_condition():
    prior = diffusion.mlp(2, [8], classes=3)
    model = latent_diffusion.Model(lambda x, y: x - 100 * y[:, None], lambda z, y: z + 100 * y[:, None], prior, True)
    params = fit(model, (X + 100 * Y[:, None], Y), make=latent_diffusion.algorithm)
    assert (latent_diffusion.sample(model, params, KEY, 3, [2, 0, 1])[:, 0] / 100).round().tolist() == [2, 0, 1]


PLAIN, CLASSES, FLOW = diffusion.mlp(2, [4]), diffusion.mlp(2, [4], classes=3), diffusion.mlp(2, [4], target="flow")


def sample(model, *condition, **options):
    return diffusion.sample(
        model, diffusion.init(model, KEY, (X, Y) if model.classes else X), KEY, 3, *condition, **options
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: diffusion.mlp(2, [4], target="noise"), "`target` must be one of"),
        (
            lambda: diffusion.mlp(2, [4], target="eps", schedule=noise_schedules.zero_terminal_snr(PLAIN.schedule)),
            "use 'v'",
        ),
        (lambda: diffusion.unet((64,), [4]), "`shape` is that of one row"),
        (lambda: fit(PLAIN._replace(shape=2), X), "`shape` must be that of one example"),
        (lambda: fit(PLAIN, X[:, :1]), r"examples of shape \(2,\), but `data`"),
        (lambda: fit(PLAIN, (X, Y)), "takes one array"),
        (lambda: fit(PLAIN._replace(net=fu.nn.mlp([2, 2])), X), "fu.nn.conditional"),
        (lambda: fit(CLASSES, (X, Y + 1)), "has classes from 1 to 3"),
        (lambda: fit(FLOW, X, min_snr=5), "leave it out for a flow"),
        (lambda: fit(PLAIN, X, average=1), "`average` must be in"),
        (lambda: sample(CLASSES), "needs a `condition`"),
        (lambda: sample(PLAIN, 1), "takes no `condition`"),
        (lambda: sample(PLAIN, guidance=2), "`guidance` needs a conditional model"),
        (lambda: sample(FLOW, sampler="ddim"), "`sampler` must be one of .'midpoint', 'euler'."),
        (lambda: sample(PLAIN, clip=(0, 1)), "`clip` must be True or False"),
        (
            lambda: diffusion.sample(CLASSES, fit(CLASSES, (X, Y), condition_dropout=0), KEY, 3, 1, guidance=2),
            "trained with `condition_dropout`",
        ),
        (
            lambda: latent_diffusion.encode(latent_diffusion.Model(lambda x: x[:, :1], torch.sin, PLAIN), X),
            "`encode` gave",
        ),
        (
            lambda: latent_diffusion.encode(latent_diffusion.Model(torch.nn.BatchNorm1d(2), torch.sin, PLAIN), X),
            "in training mode",
        ),
    ],
)
def test_bad_input_is_refused_by_name(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.slow
def test_the_digits_script(tmp_path):
    metrics = run_script("diffusion_digits.py", tmp_path, "--quick")
    assert metrics["training_rows/accuracy"] > 0.95 > metrics["ddim/accuracy"]
    assert (tmp_path / "samples.png").exists()


@pytest.mark.slow
def test_per_example_clipping_with_a_loose_bound_changes_nothing():
    options = {"optimizer": fu.optim.sgd(0.1), "steps": 3}
    assert_close(fit(CLASSES, (X, Y), gradient=fu.per_example.clipped(1e6), **options), fit(CLASSES, (X, Y), **options))
