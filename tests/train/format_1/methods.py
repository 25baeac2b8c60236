"""A small case of every method, in calls that the release of format 1 has too."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import fnunsup as fu
from fnunsup import anomaly, evaluate, models, nn

KEY, ADAM = fu.random.key(0), fu.optim.adam(1e-2)
LABELS = torch.arange(24) % 3
# Multiples of 1/64, which have the same bits on every machine.
X = (fu.random.randint(KEY, (24, 4), 1, 16) + 20 * torch.eye(4)[LABELS]) / 64
BITS, TOKENS, IMAGES = (X > 0.15).float(), (X * 64).long() % 3, X.view(24, 1, 2, 2)
DISTANCES = torch.cdist(X.double(), X.double())
JITTER = fu.data.augment.jitter(0.1)


class Trained(NamedTuple):
    algorithm: Callable[[], fu.Algorithm]
    data: Any
    use: Callable[[Any], Any]  # from params to the results of public functions
    start: Callable[[], Any] = lambda: None


class Fitted(NamedTuple):
    fit: Callable[[], Any]
    use: Callable[[Any], Any]


def using(module, *names, x=X, model=()):
    return lambda params: [getattr(module, name)(*model, params, x) for name in names]


def network(module, model, *names, x=X, data=None, more=()):
    use = using(module, *names, x=x, model=[model])
    return Trained(lambda: module.algorithm(model, ADAM, *more), x if data is None else data, use)


def sampler(module, model, **options):
    return Trained(lambda: module.algorithm(model, ADAM), X, lambda p: module.sample(model, p, KEY, 3, **options))


def siamese(module, **options):
    model = module.with_head(nn.linear(4, 3), 3, hidden=3, width=2, **options)
    return network(module, model, "encode", more=[JITTER])


def iterative(module, *names, x=X, size=2, **options):
    return Trained(lambda: module.algorithm(size, **options), x, using(module, *names, x=x))


def direct(module, *arguments, names=("transform",), **options):
    return Fitted(functools.partial(module.fit, *arguments, **options), using(module, *names))


def diffusion(model):
    def use(params):
        return models.diffusion.denoiser(model, params)(X, torch.full((24,), 0.5))

    return Trained(lambda: models.diffusion.algorithm(model, ADAM), X, use)


def hmm(emission, x):
    return iterative(models.hmm, "log_prob", "viterbi", x=x, emission=emission)


def probe(fn, **options):
    def fit():
        return fn(KEY, (X, LABELS), (X, LABELS), **options)._replace(tuning=None)  # a table cannot be saved

    return Fitted(fit, lambda result: result.probabilities(X))


def log_density(params, x):
    return -(x - params["mean"]).square().sum(-1)


AUTOENCODER, PRIOR = models.autoencoder.mlp(4, [], 2), models.diffusion.mlp(4, [2], embedding=2)
ENTROPY = models.max_entropy.continuous(lambda x: [x, x**2], -1, 2)
HEADED = models.classifier.with_head(nn.linear(4, 2), 2, 3)
LATENT = models.latent_diffusion.Model(lambda x: 2 * x, lambda z: z / 2, PRIOR)
MASKED = models.masked_tokens.cnn(3, 2, [1])
TURNED = models.rotation.with_head(nn.cnn([1, 2]), 2)

TRAINED = {
    "autoencoder": network(models.autoencoder, AUTOENCODER, "encode", "reconstruct"),
    "barlow_twins": siamese(models.barlow_twins),
    "boltzmann": Trained(
        lambda: models.boltzmann.algorithm(2, ADAM), BITS, using(models.boltzmann, "log_prob", x=BITS)
    ),
    "byol": siamese(models.byol),
    "classifier": network(models.classifier, HEADED, "probabilities", data=(X, LABELS)),
    "dec": network(models.dec, AUTOENCODER, "probabilities")._replace(
        start=lambda: models.dec.init(AUTOENCODER, KEY, models.autoencoder.init(AUTOENCODER, KEY), X, 2)
    ),
    "diffusion": diffusion(PRIOR),
    "fabia": iterative(models.fabia, "transform", "log_prob"),
    "factor_analysis": iterative(models.factor_analysis, "transform", "log_prob", size=1),
    "gan": sampler(models.gan, models.gan.mlp(4, [2], 2)),
    "gmm": iterative(models.gmm, "log_prob", "responsibilities"),
    "gmm-variational": iterative(models.gmm, "log_prob", prior=models.gmm.Prior(), variational=True),
    "hmm": hmm("gaussian", X.view(2, 12, 4)),
    "hmm-categorical": hmm("categorical", TOKENS[..., None]),
    "hmm-poisson": hmm("poisson", TOKENS[..., None]),
    "ica": iterative(models.ica, "transform"),
    "ica-infomax": iterative(models.ica, "transform", method="infomax"),
    "kmeans": iterative(models.kmeans, "assign", "cost"),
    "latent_diffusion": diffusion(PRIOR)._replace(algorithm=lambda: models.latent_diffusion.algorithm(LATENT, ADAM)),
    "likelihood": Trained(
        lambda: models.likelihood.algorithm(log_density, lambda key, x: {"mean": x[0]}),
        X,
        lambda params: log_density(params, X),
    ),
    "mae": network(models.mae, models.mae.vit((1, 2, 2), 1, 4, 1, 1, decoder_width=4), "encode", x=IMAGES),
    "masked_tokens": network(models.masked_tokens, MASKED, "encode", x=TOKENS),
    "max_entropy": Trained(
        lambda: models.max_entropy.algorithm(ENTROPY),
        torch.stack([X[:, 0], X[:, 0] ** 2], 1),
        using(models.max_entropy, "log_prob", x=X[:, 0], model=[ENTROPY]),
    ),
    "mds": iterative(models.mds, "stress", x=DISTANCES),
    "moco": siamese(models.moco, queue=24),
    "nmf": iterative(models.nmf, "transform"),
    "nmf-kl": iterative(models.nmf, "transform", loss="kl"),
    "pca": iterative(models.pca, "transform", "explained"),
    "projection_pursuit": iterative(models.projection_pursuit, "transform"),
    "rbm": iterative(models.rbm, "transform", "log_prob", x=BITS, optimizer=ADAM, chains=4),
    "rbm-gaussian": iterative(models.rbm, "free_energy", optimizer=ADAM, chains=4, visible="gaussian"),
    "rotation": network(models.rotation, TURNED, "encode", x=IMAGES),
    "simclr": siamese(models.simclr),
    "som": iterative(models.som, "assign", "quantization_error", size=(2, 2)),
    "tsne": Trained(
        lambda: models.tsne.algorithm(perplexity=4.0), X, lambda params: models.tsne.kl(params, X, perplexity=4.0)
    ),
    "vae": network(models.vae, models.vae.mlp(4, [2], 2), "encode"),
    "vicreg": siamese(models.vicreg),
}

FITTED = {
    "agglomerative": Fitted(lambda: models.agglomerative.hierarchy(X), using(models.agglomerative, "cut", x=3)),
    "calibration": Fitted(
        lambda: anomaly.calibration.fit(X[:, 1], LABELS > 0), using(anomaly.calibration, "probability", x=X[:, 1])
    ),
    "isomap": direct(models.isomap, X),
    "kernel_pca": direct(models.kernel_pca, X, 2),
    "kernel_pca-polynomial": direct(models.kernel_pca, X, 2, kernel="polynomial"),
    "knn_probe": probe(evaluate.knn_probe, k=3),
    "linear_probe": probe(evaluate.linear_probe, penalty=0.1),
    "lle": direct(models.lle, X),
    "random_projection": direct(models.random_projection, KEY, X, 2),
    "residuals": direct(anomaly.residuals, X),
    "spectral_biclustering": Fitted(
        lambda: models.spectral_biclustering.fit(KEY, X, 2), models.spectral_biclustering.biclusters
    ),
    "standardize": direct(fu.data.standardize, X, names=("transform", "inverse")),
}


class Stopped(Exception):
    pass


def sweep(name, *, stop_at=None, **options):
    def callback(config, step, metrics):
        if step == stop_at:
            raise Stopped

    method = TRAINED[name]
    options = {"steps": 4, "every": 2, "seeds": 2, "progress": False, "callback": callback} | options
    return fu.sweep(lambda: method.algorithm(), method.data, **options)


def long_sweep(name, start, **options):
    """It seals a part of its history and of its evaluations. With `start` it begins alike on every machine."""
    return sweep(name, params=start, held_out=X[:4], **{"steps": 1006, "every": 1, "save_every": 334} | options)


LONG = ["kmeans", "vae"]
