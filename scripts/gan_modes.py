"""How often each GAN loss drops modes of a ring of 8 Gaussians, over 32 seeds; then the best recipe on 32 new seeds."""

import math

import matplotlib.pyplot as plt
import pandas as pd
import torch
from _experiment import make_parser, training_on, write_metrics

import fnunsup as fu
from fnunsup.models import gan
from fnunsup.plot import COLORS

args = make_parser(__doc__, quick="two seeds and a few steps, not compiled").parse_args()
_, sweep = training_on(args.device)
seeds, steps = (2, 2) if args.quick else (32, 2500)

RADIUS, STD = 2, 0.02
LOSSES = ["non_saturating", "minimax", "hinge", "wasserstein"]
RECIPES = {  # the loss, and the weights of R1 and of the gradient penalty
    "minimax": ("minimax", 0, 0),
    "non_saturating": ("non_saturating", 0, 0),
    "hinge": ("hinge", 0, 0),
    "wasserstein_gp": ("wasserstein", 0, 0.1),
    "minimax_r1": ("minimax", 0.05, 0),
    "non_saturating_r1": ("non_saturating", 0.05, 0),
    "hinge_r1": ("hinge", 0.05, 0),
}

data_key, sample_key, critic_key = fu.random.split(fu.random.key(0), 3)
angles = torch.arange(8) * math.pi / 4
centers = RADIUS * torch.stack([angles.cos(), angles.sin()], 1)
x, held_out = (centers.repeat(2820, 1) + STD * fu.random.normal(data_key, (22560, 2))).split(20000)
# A tanh saturates, so the generator can send whole regions of the latent space to one narrow mode.
generator = fu.nn.mlp([8, 32, 32, 32, 2], activation=fu.nn.tanh)
model = gan.Model(generator, fu.nn.mlp([2, 32, 32, 32, 1], activation=fu.nn.leaky_relu(0.2)), latent=8)


def experiment(loss, r1, penalty):
    """The loss is a number here, so that all recipes share one compiled program. Elsewhere, pass its name."""

    def chosen(objective):
        return lambda *scores: sum((loss == i) * objective(*scores, name) for i, name in enumerate(LOSSES))

    losses = chosen(fu.objectives.critic_loss), chosen(fu.objectives.generator_loss)
    optimizer = fu.optim.adam(fu.optim.cosine(5e-3, steps), b1=0.5, b2=0.99)
    return gan.algorithm(model, optimizer, loss=losses, r1=r1, gradient_penalty=penalty, average=0.99)


def train(recipe, seeds):
    """A row of measures for each seed, and the first seed's samples. A run that diverged covers nothing."""
    loss, r1, penalty = RECIPES[recipe]
    grid = {"loss": [LOSSES.index(loss)], "r1": [r1], "penalty": [penalty]}
    runs = sweep(experiment, x, seeds=list(seeds), grid=grid, steps=steps, batch_size=64, compile=not args.quick)
    rows, samples = [], runs.map(lambda run: gan.sample(model, run.params, sample_key, len(held_out)))
    for run, own in zip(runs, samples, strict=True):
        diverged = run.status == "diverged"
        accuracy = gan.evaluate(model, run.params, critic_key, held_out, loss=loss)["accuracy"].mean().item()
        rows.append(measures(own * math.nan if diverged else own) | {"accuracy": accuracy, "diverged": diverged})
    return pd.DataFrame(rows), samples[0]


def measures(samples):
    _, modes, quality, full = fu.metrics.mode_coverage(samples, centers, STD)
    return {"collapse": bool(modes < 8), "modes": int(modes), "quality": float(quality), "full_coverage": bool(full)}


results = {recipe: train(recipe, range(seeds)) for recipe in RECIPES}
best = max(RECIPES, key=lambda recipe: tuple(results[recipe][0][["full_coverage", "quality"]].mean()))
results["best"] = train(best, range(1000, 1000 + seeds))
gaussian = x.mean(0) + fu.random.normal(sample_key, held_out.shape) @ torch.linalg.cholesky(x.T.cov()).T
baselines = {"gaussian": measures(gaussian), "true_samples": measures(held_out)}

means = {name: rows.mean().to_dict() for name, (rows, _) in results.items()} | baselines
print(pd.DataFrame.from_dict(means, orient="index").astype(float).round(3).to_string(na_rep=""))
print(f"The row 'best' is {best} on {seeds} new seeds.")
metrics = {f"{name}_{measure}": float(value) for name, row in means.items() for measure, value in row.items()}
write_metrics(args.out, metrics)

titles = {recipe: recipe for recipe in RECIPES} | {"best": f"{best}, new seeds"}
figure, axes = plt.subplots(2, 4, figsize=(13, 7), layout="constrained", sharex=True, sharey=True)
for ax, (name, (rows, samples)) in zip(axes.flat, results.items(), strict=True):
    ax.scatter(*samples.T, s=3, alpha=0.3, color=COLORS[0], label="samples of the first seed")
    ax.scatter(*centers.T, s=150, facecolors="none", edgecolors=COLORS[3], label="true modes")
    ax.set(xlim=(-2.6, 2.6), ylim=(-2.6, 2.6), aspect="equal", xlabel="x₁", ylabel="x₂")
    ax.set_title(f"{titles[name]}\n{rows.modes[0]} modes, {rows.quality[0]:.0%} within 3σ", fontsize=10)
    ax.label_outer()
figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=2)
figure.savefig(args.out / "samples.png", dpi=110)

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained", sharey=True)
for place, (rows, _) in enumerate(results.values()):
    for ax, measure in (left, "modes"), (right, "quality"):
        ax.scatter(rows[measure], place + torch.linspace(-0.3, 0.3, seeds), s=10, color=COLORS[0])
        ax.axhline(place + 0.5, color="0.85", linewidth=0.8)
left.set(yticks=range(len(titles)), yticklabels=list(titles.values()), xlabel="modes covered", xlim=(-0.3, 8.3))
left.set_ylim(len(titles) - 0.5, -0.5)
right.axvline(0.8, color=COLORS[3], linestyle="--")
right.set(xlabel="share of samples within 3σ of a mode (dashed: the 0.8 needed)", xlim=(-0.02, 1.02))
figure.suptitle("One dot for each seed")
figure.savefig(args.out / "coverage.png", dpi=110)
