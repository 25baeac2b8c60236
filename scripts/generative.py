"""A conditional VAE, GAN and latent diffusion on Fashion-MNIST, over seeds, against a Gaussian per class."""

import sys
import time
from functools import partial

import matplotlib.pyplot as plt
import pandas as pd
import torch
from _experiment import make_parser, training_on, with_intervals, write_metrics

import fnunsup as fu
from fnunsup.models import autoencoder, classifier, diffusion, gan, gmm, latent_diffusion, vae

args = make_parser(__doc__, quick="a few rows and steps", fashion_mnist=True, search=True).parse_args()
fit, sweep = training_on(args.device)
SHAPE, STEPS = (1, 28, 28), {"vae": 2500, "gan": 3000, "diffusion": 6000}
# The winners of --search, except that the guidance came a close second by distance, and first by utility.
SETTINGS = {"vae": {"beta": 0.29}, "gan": {"lr": 3e-3}, "diffusion": {"guidance": 1.23}}

everything, test = fu.data.fashion_mnist(args.data)
n = 200 if args.quick else 5000 if args.search else 10_000  # rows in each set that is compared
train = fu.tree.take(everything, slice(600 if args.quick else 50_000))
spare, test = fu.tree.take(everything, slice(50_000, 50_000 + n)), fu.tree.take(test, slice(n))
fit_key, sample_key, judge_key, loss_key, search_key = fu.random.split(fu.random.key(0), 5)
seeds, labels = [100] if args.search else range(2 if args.quick else 3), torch.arange(n) % 10


def size(steps, batch_size):
    return {"steps": 10 if args.quick else steps, "batch_size": batch_size}


def muon(peak, steps):
    schedule = fu.optim.warmup_cosine(peak, steps // 20, steps)
    return fu.optim.muon(schedule, momentum=0.9, weight_decay=0.04, ns_steps=3, adjust_lr="match_rms_adamw")


# A family gives a pair for each setting and seed: `sample(key, n, labels)`, and `loss(data)`, which is low for the rows
# that the model knows well.
def fit_gaussian():
    classes = [train.x[train.y == label].flatten(1).double() for label in range(10)]
    ridge = 1e-4 * torch.eye(784)
    each = [gmm.Params(x.new_ones(1), x.mean(0)[None], (x.T.cov() + ridge)[None]) for x in classes]

    def by_class(fn, labels):
        parts = [fn(label, labels == label) for label in range(10)]
        return torch.cat(parts).float()[labels.argsort(stable=True).argsort()]

    def sample(key, n, labels):
        keys = fu.random.split(key, 10)
        x = by_class(lambda c, rows: gmm.sample(each[c], keys[c], int(rows.sum())), labels)
        return x.clamp(0, 1).view(-1, *SHAPE)

    return [(sample, lambda data: by_class(lambda c, rows: -gmm.log_prob(each[c], data.x[rows].flatten(1)), data.y))]


def fit_vae(settings, steps):
    model = vae.subpixel(SHAPE, 192, 32, classes=10)

    def experiment(beta):
        return vae.algorithm(model, muon(0.01, steps), beta=beta)

    def loss(params, data):
        return -vae.evaluate(model, params, loss_key, data)["elbo"]

    runs = sweep(experiment, train, seeds=seeds, grid=settings, **size(steps, 256))
    return [(partial(vae.sample, model, run.params), partial(loss, run.params)) for run in runs]


def fit_gan(settings, steps):
    """A GAN trains best on pixels from −1 to 1."""
    model = gan.dcgan(SHAPE, [16, 32], 32, classes=10, output=fu.nn.tanh)

    def experiment(lr):
        return gan.algorithm(model, fu.optim.adam(lr, b1=0.5, b2=0.99), average=0.99)

    def sample(params, *arguments):
        return (gan.sample(model, params, *arguments) + 1) / 2

    def loss(params, data):
        batches = zip((2 * data.x - 1).split(1000), torch.eye(10)[data.y].split(1000), strict=True)
        return -torch.cat([model.critic.apply(params.critic, batch)[:, 0] for batch in batches])

    runs = sweep(experiment, train._replace(x=2 * train.x - 1), seeds=seeds, grid=settings, **size(steps, 64))
    return [(partial(sample, run.params), partial(loss, run.params)) for run in runs]


def fit_diffusion(settings, steps):
    """All seeds share one autoencoder. Guidance acts only in sampling, so all settings share their runs."""
    coder = autoencoder.cnn(SHAPE, 48, 3, loss="cross_entropy")
    weights = fit(fit_key, autoencoder.algorithm(coder, muon(0.02, 1500)), train.x, **size(1500, 64)).params
    halves = (partial(half, coder, weights) for half in (autoencoder.encode, autoencoder.decode))
    model = latent_diffusion.Model(*halves, diffusion.mlp(3 * 7 * 7, [384] * 3, classes=10))

    def loss(params, data):
        return latent_diffusion.evaluate(model, params, loss_key, data)["loss"]

    latents, algorithm = latent_diffusion.encode(model, train), diffusion.algorithm(model.prior, muon(0.01, steps))
    runs = sweep(lambda: algorithm, latents, seeds=seeds, **size(steps, 512))
    sample = partial(latent_diffusion.sample, model)
    return [(partial(sample, run.params, **own), partial(loss, run.params)) for own in settings for run in runs]


def timed(fn, *inputs):
    start = time.process_time()
    return fn(*inputs), time.process_time() - start


def utility(real, samples):
    return fu.evaluate.utility(judge_key, real, samples, standardize=False).accuracy


def coarse_pixels(x):
    """The space in which copies are sought. The classifier has seen the training images, so it would not be fair."""
    return torch.nn.functional.avg_pool2d(x, 2)


convolutions = fu.nn.cnn([1, 16, 32], norm="batch", pool=fu.nn.flatten)
encoder = fu.nn.sequential(convolutions, fu.nn.linear(32 * 7 * 7, 64), fu.nn.relu)
judge, adam = classifier.with_head(encoder, 64, 10), fu.optim.adam(fu.optim.warmup_cosine(3e-3, 100, 1500))
judge_params = fit(fu.random.fold_in(fit_key, 0), classifier.algorithm(judge, adam), train, **size(1500, 128)).params
features, words = partial(classifier.encode, judge, judge_params), {"features": "a small CNN classifier's last layer"}

families = {"vae": fit_vae, "gan": fit_gan, "diffusion": fit_diffusion}
if args.search:
    ranges = {
        "vae": {"beta": fu.search.log_uniform(0.2, 1)},
        "gan": {"lr": fu.search.log_uniform(5e-4, 4e-3)},
        "diffusion": {"guidance": fu.search.uniform(1, 2)},
    }
    winners = {}
    for name, family in families.items():
        settings = fu.search.sample(search_key, 4, **ranges[name])
        steps = STEPS[name] if name == "diffusion" else STEPS[name] // 3
        drawn = [sample(sample_key, n, labels) for sample, _ in family(settings, steps)]
        distances = [fu.metrics.frechet_distance(features(spare.x), features(x)).item() for x in drawn]
        utilities = [float(utility(spare, (x, labels))) for x in drawn]
        table = pd.DataFrame(settings).assign(frechet_distance=distances, utility=utilities)
        table = table.sort_values("frechet_distance")
        print(f"{name}, on validation images:\n{table.to_string(index=False)}")
        winners |= table.iloc[0].add_prefix(f"{name}_").to_dict()
    write_metrics(args.out, winners)
    sys.exit()


def judged(samples, losses=None):
    scores = fu.evaluate.judge_samples(judge_key, test.x, samples.x, features=features, name=words["features"])
    some = samples.x[: n // 2]
    leaks = fu.evaluate.memorization(judge_key, train.x, test.x, some, losses=losses, features=coarse_pixels)
    return {
        "utility": utility(test, samples),
        **{measure: value for measure, value in scores._asdict().items() if isinstance(value, float)},
        **{measure: getattr(leaks, measure) for measure in [*leaks.p_values, "verdict"]},
    }


trainers = {name: partial(family, [SETTINGS[name]], STEPS[name]) for name, family in families.items()}
rows, drawn, scores = {"real": [judged(spare)]}, {}, {}
for name, trainer in ({"gaussian": fit_gaussian} | trainers).items():
    (models, training_seconds), rows[name] = timed(trainer), []
    scores[f"{name}_training_seconds"] = training_seconds / len(models)  # the seeds train together
    for seed, (sample, loss) in enumerate(models):
        x, seconds = timed(sample, fu.random.fold_in(sample_key, seed), n, labels)
        cost = {"ms_per_sample": 1000 * seconds / n}
        rows[name].append(judged(fu.data.Dataset(x, labels), (loss(train), loss(test))) | cost)
        drawn.setdefault(name, (x, labels))
drawn["real"] = spare

for name, own in rows.items():
    table = pd.DataFrame(own)
    words[f"{name}_verdict"] = ", ".join(table.pop("verdict").unique())
    scores |= {f"{name}_{measure}": list(x) if len(x) > 1 else x[0] for measure, x in table.items()}
scores["classifier_accuracy"] = (classifier.predict(judge, judge_params, test.x) == test.y).double().mean()
print(*(f"{name}: {value}" for name, value in words.items()), sep="\n")
write_metrics(args.out, with_intervals(scores) | words)

titles = {"gaussian": "Gaussian", "vae": "VAE", "gan": "GAN", "diffusion": "Latent diffusion", "real": "Real"}
figure, axes = plt.subplots(1, 5, figsize=(16, 5.4), layout="constrained", gridspec_kw={"wspace": 0.08})
for ax, (name, (x, y)) in zip(axes, drawn.items(), strict=True):
    fu.plot.images(torch.cat([x[y == label][:6] for label in range(10)]), columns=6, ax=ax).set_title(titles[name])
figure.suptitle("The first six samples of each class from the first seed, a class in each row")
figure.savefig(args.out / "samples.png", dpi=130)

figure, axes = plt.subplots(3, 2, figsize=(13, 10), layout="constrained", gridspec_kw={"hspace": 0.08})
for ax, (name, (x, _)) in zip(axes.flat, drawn.items(), strict=False):
    fu.plot.nearest_images(train.x, x[:500], features=coarse_pixels, ax=ax).set_title(titles[name])
axes[-1, -1].set_axis_off()
figure.suptitle(f"Of {min(n, 500)} samples, those most like copies of a training image")
figure.savefig(args.out / "nearest.png", dpi=110)
