"""The autoencoder and its baselines. Each yields (method, seed, setting, file, each sensor's part of the scores)."""

import functools
import itertools

import torch

import fnunsup as fu
from fnunsup import anomaly
from fnunsup.data import augment
from fnunsup.models import autoencoder, gmm, pca

MAIN, NO_MODEL, PLAIN = "autoencoder", "no model, residuals", "plain AR(1) residual"
WINDOW = 4


def autoencoders(sweep, logs, settings, seeds, steps):
    model = autoencoder.mlp((len(next(iter(logs.values())).sensors), WINDOW), [16], 4, activation=torch.tanh)
    corrupt = augment.compose(augment.mask(0.25), augment.jitter(1.0))
    algorithm = autoencoder.algorithm(model, fu.optim.adam(5e-3), corrupt=corrupt)

    @functools.lru_cache(1)  # the seeds of one case follow each other
    def windows(file, setting):
        return fu.data.windows(logs[file].inputs(setting).float(), WINDOW, segments=logs[file].segments)

    def training(file, setting):
        x, last = windows(file, setting)
        return x[logs[file].train[last]]

    for file, setting, run in models(
        sweep, algorithm, training, logs, settings, seeds=seeds, steps=steps, batch_size=16
    ):
        x, last = windows(file, setting)
        scores = anomaly.reconstruction(functools.partial(autoencoder.reconstruct, model, run.params), x)
        yield MAIN, run.config["seed"], setting, file, logs[file].parts(scores, last)


def baselines(sweep, logs, settings, steps):
    """On the raw sensors, with a median of five scores, and on the same residuals as the autoencoder."""

    def training(file, setting):
        return logs[file].inputs(setting)[logs[file].train]

    for file, setting, run in models(sweep, gmm.algorithm(2), training, logs, [None, *settings], seeds=1, steps=steps):
        log, z = logs[file], logs[file].inputs(setting)
        main, mixture = pca.fit(z[log.train], share=0.85), anomaly.mixture(run.params, z).values
        t2, q = anomaly.t_squared(main, z).values, anomaly.q_residual(main, z).values
        for method, values in {
            "T²": anomaly.t_squared(pca.fit(z[log.train]), z).values,
            "T² + Q": torch.maximum(*(v / v[log.train].quantile(0.99).clamp(min=1e-9) for v in (t2, q))),
            "mixture": mixture - mixture[log.train].median(),
        }.items():
            values = values if setting else anomaly.sustained(values, 3, 5, segments=log.segments)
            whole = anomaly.Scores(values, torch.ones(len(z), 1))
            yield f"{method}, {'residuals' if setting else 'raw'}", 0, setting, file, log.parts(whole)
        if setting:
            squares = log.parts(anomaly.reconstruction(torch.zeros_like, z))
            yield NO_MODEL, 0, setting, file, squares
            if setting.order == 1 and not setting.damped:
                yield PLAIN, 0, setting, file, squares


def leaderboard_t_squared(log):
    """Alarms by SKAB's own limit, which is for eight sensors and 400 rows. Its median runs across gaps in time."""
    z = log.inputs(None)
    scores = log.parts(anomaly.t_squared(pca.fit(z[log.train]), z)).sum(1)[log.start :]
    return anomaly.alarms(anomaly.sustained(scores, 3, 5), 2 * 27.3454, missing="quiet")


def models(sweep, algorithm, data, logs, settings, **options):
    """A model for each file, setting and seed, all in one batched program."""
    cases = list(itertools.product(logs, settings))
    grid = {"case": range(len(cases))}
    for run in sweep(lambda case: algorithm, lambda config: data(*cases[config["case"]]), grid=grid, **options):
        file, setting = cases[run.config["case"]]
        if run.status == "diverged":
            raise ValueError(f"training diverged on {file}")
        yield file, setting, run
