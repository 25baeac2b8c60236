"""Fill in the hidden 75% of Fashion-MNIST's 4 × 4 patches with masked autoencoders trained at three mask rates."""

import matplotlib.pyplot as plt
import torch
from _experiment import make_parser, print_metrics, training_on, write_metrics

import fnunsup as fu
from fnunsup.models import mae

args = make_parser(__doc__, quick="a few images and steps", fashion_mnist=True).parse_args()
_, sweep = training_on(args.device)
RATE, RATES = 0.75, [0.5, 0.75, 0.9]
steps, rows = (10, 100) if args.quick else (1000, 500)

train, test = (part.x for part in fu.data.fashion_mnist(args.data))
train, validation = train[rows:], train[:rows]
if args.quick:
    train, test = train[:5000], test[:300]
model = mae.vit((1, 28, 28), 4, width=64, depth=2, heads=4, decoder_width=32, hidden=128)


def experiment(rate):
    optimizer = fu.optim.adamw(fu.optim.warmup_cosine(5e-3, steps // 10, steps), b2=0.95)
    return mae.algorithm(model, optimizer, rate=rate, held_out_rate=RATE)


def linear_guesses(x, hidden):
    """The mean of the hidden pixels given the visible, under one Gaussian with the training images' covariance."""
    mean, covariance = train.flatten(1).mean(0), train.flatten(1).T.cov() + 1e-3 * torch.eye(784)
    guesses = []
    for image, seen in zip(x.flatten(1), ~hidden.flatten(1), strict=True):
        rows = covariance[seen]
        guesses.append(mean + torch.linalg.solve(rows[:, seen], (image - mean)[seen]) @ rows)
    return torch.stack(guesses).view_as(x)


options = {"steps": steps, "every": steps // 5, "batch_size": 32, "held_out": validation}
runs = sweep(experiment, train, seeds=1, static={"rate": RATES}, **options)

visible = mae.choose_visible(model, fu.random.key(1), len(test), RATE)
hidden = mae.hidden_pixels(model, visible)
guesses = {f"rate={run.config['rate']}/masked": mae.reconstruct(model, run.params, test, visible) for run in runs}
guesses["masked"] = guesses[f"rate={RATE}/masked"]
guesses["linear"] = linear_guesses(test, hidden)
guesses["mean_image"] = train.mean(0).expand_as(test)
metrics = {f"{name}_mse": fu.objectives.masked_mse(x, test, hidden).mean().item() for name, x in guesses.items()}
print_metrics(metrics)
write_metrics(args.out, metrics)

shown = {
    "Test images": test,
    "What the model is given": torch.full_like(test, 0.5),
    f"Masked autoencoder: error {metrics['masked_mse']:.4f}": guesses["masked"],
    f"Linear prediction: error {metrics['linear_mse']:.4f}": guesses["linear"],
    f"Mean image: error {metrics['mean_image_mse']:.4f}": guesses["mean_image"],
}
figure, axes = plt.subplots(len(shown), figsize=(11, 6.5), layout="constrained")
for ax, (title, x) in zip(axes, shown.items(), strict=True):
    fu.plot.images(x[:12].where(hidden[:12], test[:12]), columns=12, limits=(0, 1), ax=ax).set_title(title)
figure.savefig(args.out / "reconstructions.png", dpi=110)

ax = fu.plot.curves(runs, "val/loss")
ax.set(ylabel="mean squared error of hidden pixels", title=f"Validation images, {RATE:.0%} hidden")
ax.get_legend().set_title("share hidden in training")
ax.figure.savefig(args.out / "rates.png", dpi=110)
