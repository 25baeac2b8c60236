"""A β-VAE ablation on handwritten digits: 3 values of β × 2 learning rates × 16 seeds, as one compiled sweep."""

import matplotlib.pyplot as plt
from _experiment import make_parser, training_on, write_metrics

import fnunsup as fu
from fnunsup.models import vae

args = make_parser(__doc__, quick="a few seeds and steps, not compiled").parse_args()
_, sweep = training_on(args.device)

x = fu.data.digits().x
model = vae.mlp(64, hidden=[128], latent=8)


def experiment(beta, lr):
    return vae.algorithm(model, fu.optim.adam(lr), beta=beta)


grid = {"beta": [0.25, 1, 4], "lr": [1e-3, 3e-3]}
size = {"seeds": 2, "steps": 40, "every": 10} if args.quick else {"seeds": 16, "steps": 2000, "compile": True}
runs = sweep(experiment, x[:1500], held_out=x[1500:], grid=grid, batch_size=64, **size)

print("Held-out ELBO in nats per image, with its 95% interval over seeds:")
print(runs.summary("val/elbo").round(3).to_string(index=False))

metrics = ["val/elbo", "val/reconstruction", "val/kl"]
means = {
    f"beta={row.beta:g}/lr={row.lr:g}/{metric}": row.mean
    for metric in metrics
    for row in runs.summary(metric).itertuples()
}
write_metrics(args.out, means)

figure, axes = plt.subplots(1, 3, figsize=(14, 4.2), layout="constrained")
for ax, metric in zip(axes, metrics, strict=True):
    legend = fu.plot.curves(runs, metric, ax=ax).get_legend()
    ax.set_ylabel(f"{metric} (nats per image)")
    legend.set_visible(False)
figure.legend(
    legend.legend_handles,
    [text.get_text() for text in legend.texts],
    loc="outside right center",
    title="mean, 95% band",
)
figure.savefig(args.out / "curves.png", dpi=110)

figure, axes = plt.subplots(1, 3, figsize=(12, 4.4), layout="constrained", gridspec_kw={"wspace": 0.08})
for ax, beta in zip(axes, grid["beta"], strict=True):
    best = runs.select(beta=beta).best("val/elbo", "max")
    fu.plot.images(vae.sample(model, best.params, fu.random.key(0), 64).view(-1, 8, 8), columns=8, ax=ax)
    ax.set_title(f"β = {beta}: KL {best.final('val/kl'):.1f} nats")
figure.suptitle("Samples from the prior, by the best run of each β")
figure.savefig(args.out / "samples.png", dpi=110)
