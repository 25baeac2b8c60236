"""A conditional VAE, GAN and latent diffusion on Fashion-MNIST, against a Gaussian per class and real images."""

import time
from functools import partial

import matplotlib.pyplot as plt
import pandas as pd
import torch
from _experiment import make_parser, training_on, write_metrics

import fnunsup as fu
from fnunsup.models import autoencoder, classifier, diffusion, gan, gmm, latent_diffusion, vae

parser = make_parser(__doc__, quick="a few rows and steps", fashion_mnist=True)
parser.add_argument("--validate", action="store_true", help="judge on spare training images, to choose settings")
args = parser.parse_args()
fit_once, _ = training_on(args.device)

everything, test = (fu.data.Dataset(x.flatten(1), y) for x, y in fu.data.fashion_mnist(args.data))
n = 200 if args.quick else 5000 if args.validate else 10_000  # rows in each set that is compared
train = fu.tree.take(everything, slice(500 if args.quick else 50_000))
spare = fu.tree.take(everything, slice(50_000, 50_000 + n))
real = fu.tree.take(everything, slice(-n, None)) if args.validate else fu.tree.take(test, slice(n))
fit_key, sample_key, judge_key, loss_key = fu.random.split(fu.random.key(0), 4)


def fit(part, algorithm, data, steps, batch_size=128):
    size = {"steps": 10 if args.quick else steps, "batch_size": batch_size}
    return fit_once(fu.random.fold_in(fit_key, part), algorithm, data, **size).params


def adam(peak, steps):
    return fu.optim.adam(fu.optim.warmup_cosine(peak, 100, steps))


# Each family gives `sample(key, n, labels)`, and `loss(data)` for each row, which is low where it knows the row well.
def fit_gaussian():
    classes = [train.x[train.y == label].double() for label in range(10)]
    ridge = 1e-4 * torch.eye(784)
    each = [gmm.Params(x.new_ones(1), x.mean(0)[None], (x.T.cov() + ridge)[None]) for x in classes]

    def by_class(fn, labels):
        parts = [fn(label, labels == label) for label in range(10)]
        return torch.cat(parts).float()[labels.argsort(stable=True).argsort()]

    def sample(key, n, labels):
        keys = fu.random.split(key, 10)
        return by_class(lambda c, rows: gmm.sample(each[c], keys[c], int(rows.sum())), labels).clamp(0, 1)

    return sample, lambda data: by_class(lambda c, rows: -gmm.log_prob(each[c], data.x[rows]), data.y)


def fit_vae():
    # A loud class and no annealing keep the class out of the code, so that samples follow their labels.
    model, loud = vae.mlp(784, [256, 256], 16, condition_size=10), 8 * torch.eye(10)
    params = fit(1, vae.algorithm(model, adam(2e-3, 3500)), (train.x, loud[train.y]), 3500)

    def loss(data):
        return -vae.evaluate(model, params, loss_key, (data.x, loud[data.y]))["elbo"]

    return lambda key, n, labels: vae.sample(model, params, key, n, loud[labels]), loss


def fit_gan():
    model = gan.mlp(784, [256, 256], 32, classes=10, output=fu.nn.sigmoid)
    params = fit(2, gan.algorithm(model, fu.optim.adam(1e-3, b1=0.5, b2=0.99), average=0.995), train, 4500, 64)

    def loss(data):
        return -model.critic.apply(params.critic, (data.x, torch.eye(10)[data.y]))[:, 0]

    return partial(gan.sample, model, params), loss


def fit_diffusion():
    coder = autoencoder.mlp(784, [256], 32, loss="cross_entropy")
    weights = fit(3, autoencoder.algorithm(coder, adam(3e-3, 4000)), train.x, 4000)
    prior = diffusion.mlp(32, [256, 256, 256], classes=10)
    halves = (partial(half, coder, weights) for half in (autoencoder.encode, autoencoder.decode))
    model = latent_diffusion.Model(*halves, prior)
    codes = latent_diffusion.encode(model, train)
    params = fit(4, diffusion.algorithm(prior, adam(3e-3, 5000), condition_dropout=0), codes, 5000)

    def loss(data):
        return latent_diffusion.evaluate(model, params, loss_key, data)["loss"]

    return partial(latent_diffusion.sample, model, params), loss


def timed(fn, *inputs):
    start = time.process_time()
    return fn(*inputs), time.process_time() - start


def coarse_pixels(x):
    """The space in which copies are sought. The classifier has seen the training images, so it would not be fair."""
    return torch.nn.functional.avg_pool2d(x.view(-1, 1, 28, 28), 2)


convolutions = fu.nn.cnn([1, 16, 32], norm="batch", pool=fu.nn.flatten)
encoder = fu.nn.sequential(fu.nn.unflatten(1, 28, 28), convolutions, fu.nn.linear(32 * 7 * 7, 64), fu.nn.relu)
judge = classifier.with_head(encoder, 64, 10)
judge_params = fit(0, classifier.algorithm(judge, adam(3e-3, 1500)), train, 1500)
features = {"features": partial(encoder.apply, judge_params.encoder), "name": "a small CNN classifier's last layer"}

families = {"gaussian": fit_gaussian, "vae": fit_vae, "gan": fit_gan, "diffusion": fit_diffusion}
rows, drawn = {}, {}
for name in [*families, "real"]:
    samples, losses, costs = spare, None, {}
    if name in families:
        (sample, loss), costs["training_seconds"] = timed(families[name])
        labels = torch.arange(n) % 10
        x, seconds = timed(sample, sample_key, n, labels)
        samples, losses = fu.data.Dataset(x, labels), (loss(train), loss(real))
        costs["ms_per_sample"] = 1000 * seconds / n
    scores = fu.evaluate.judge_samples(judge_key, real.x, samples.x, **features)
    leaks = fu.evaluate.memorization(
        judge_key, train.x, real.x, samples.x[: n // 2], losses=losses, features=coarse_pixels
    )
    rows[name] = {
        "utility": fu.evaluate.utility(judge_key, real, samples, standardize=False).accuracy,
        **{measure: value for measure, value in scores._asdict().items() if isinstance(value, float)},
        **{measure: getattr(leaks, measure) for measure in [*leaks.p_values, "verdict"]},
        **costs,
    }
    drawn[name] = samples

table = pd.DataFrame(rows)
print(f"{n:,} samples against {n:,} real images, in {scores.features}:")
print(table.map(lambda value: f"{value:.4g}" if isinstance(value, float) else value).to_string())
metrics = {f"{name}_{measure}": value for name, row in rows.items() for measure, value in row.items()}
metrics["features"] = scores.features
metrics["classifier_accuracy"] = (classifier.predict(judge, judge_params, real.x) == real.y).double().mean().item()
write_metrics(args.out, metrics)

titles = {"gaussian": "Gaussian", "vae": "VAE", "gan": "GAN", "diffusion": "Latent diffusion", "real": "Real"}
figure, axes = plt.subplots(1, 5, figsize=(16, 5.4), layout="constrained", gridspec_kw={"wspace": 0.08})
for ax, (name, (x, y)) in zip(axes, drawn.items(), strict=True):
    first = torch.cat([x[y == label][:6] for label in range(10)])
    fu.plot.images(first.view(-1, 28, 28), columns=6, ax=ax).set_title(titles[name])
figure.suptitle("The first six samples of each class, a class in each row")
figure.savefig(args.out / "samples.png", dpi=130)

figure, axes = plt.subplots(3, 2, figsize=(13, 10), layout="constrained", gridspec_kw={"hspace": 0.08})
for ax, (name, (x, _)) in zip(axes.flat, drawn.items(), strict=False):
    pictures = train.x.view(-1, 28, 28), x[:500].view(-1, 28, 28)
    fu.plot.nearest_images(*pictures, features=coarse_pixels, ax=ax).set_title(titles[name])
axes[-1, -1].set_axis_off()
figure.suptitle(f"Of {len(pictures[1])} samples, those most like copies of a training image")
figure.savefig(args.out / "nearest.png", dpi=110)
