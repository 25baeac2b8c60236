"""Fill in the hidden 75% of Fashion-MNIST's 4 × 4 patches with masked autoencoders trained at three mask rates."""

import matplotlib.pyplot as plt
import torch
from _experiment import end_search, make_parser, training_on, with_intervals, write_metrics

import fnunsup as fu
from fnunsup.models import mae

args = make_parser(__doc__, quick="a few images and steps", fashion_mnist=True, search=True).parse_args()
_, sweep = training_on(args.device)
RATE, RATES = 0.75, [0.5, 0.75, 0.9]
steps, rows = (10, 100) if args.quick else (500 if args.search else 2000, 2000)

train, test = (part.x for part in fu.data.fashion_mnist(args.data))
train, validation = train[rows:], train[:rows]
if args.quick:
    train, test = train[:5000], test[:300]
model = mae.vit((1, 28, 28), 4, width=64, depth=2, heads=4, hidden=128)


def experiment(rate=RATE, lr=0.013, weight_decay=0.08):  # the winners of --search
    schedule = fu.optim.warmup_cosine(lr, steps // 10, steps)
    optimizer = fu.optim.muon(schedule, momentum=0.9, weight_decay=weight_decay, adjust_lr="match_rms_adamw")
    return mae.algorithm(model, optimizer, rate=rate, held_out_rate=RATE)


def linear_guesses(x, hidden):
    """The mean of the hidden pixels given the visible, under one Gaussian with the training images' covariance."""
    mean, covariance = train.flatten(1).mean(0), train.flatten(1).T.cov() + 1e-3 * torch.eye(784)
    guesses = []
    for image, seen in zip(x.flatten(1), ~hidden.flatten(1), strict=True):
        rows = covariance[seen]
        guesses.append(mean + torch.linalg.solve(rows[:, seen], (image - mean)[seen]) @ rows)
    return torch.stack(guesses).view_as(x)


options = {"steps": steps, "every": steps if args.search else steps // 10, "batch_size": 64, "held_out": validation}
if args.search:
    ranges = {"lr": fu.search.log_uniform(3e-3, 5e-2), "weight_decay": fu.search.log_uniform(3e-3, 0.3)}
    settings = fu.search.sample(fu.random.key(0), 4, **ranges)
    runs = sweep(experiment, train, seeds=[100], grid=settings, **options)
    end_search(args.out, runs, lambda run: -run.final("val/loss"))
runs = sweep(experiment, train, seeds=3, static={"rate": RATES}, **options)

visible = mae.choose_visible(model, fu.random.key(1), len(test), RATE)
hidden = mae.hidden_pixels(model, visible)


def error(guesses):
    return fu.objectives.masked_mse(guesses, test, hidden).mean()


def filled(run):
    return mae.reconstruct(model, run.params, test, visible)


guesses = {"masked": filled(runs.select(rate=RATE)[0]), "linear": linear_guesses(test, hidden)}
guesses["mean_image"] = train.mean(0).expand_as(test)
errors = {f"rate={rate}/masked_mse": [error(filled(run)) for run in runs.select(rate=rate)] for rate in RATES}
errors["masked_mse"] = errors[f"rate={RATE}/masked_mse"]
metrics = with_intervals(errors | {f"{name}_mse": error(guesses[name]) for name in ("linear", "mean_image")})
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
