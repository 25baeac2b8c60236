"""A class-conditional U-Net on 8 × 8 handwritten digits, under three samplers and guidance, beside two baselines."""

import matplotlib.pyplot as plt
import torch
from _experiment import make_parser, training_on, write_metrics
from sklearn.svm import SVC

import fnunsup as fu
from fnunsup.models import diffusion

args = make_parser(__doc__, quick="a tiny net and a few steps").parse_args()
fit, _ = training_on(args.device)

split_key, fit_key, sample_key = fu.random.split(fu.random.key(0), 3)
x, y = fu.tree.take(fu.data.digits(), fu.random.permutation(split_key, 1797))
(x, y), (test_x, test_y) = (x[:1500], y[:1500]), (x[1500:], y[1500:])
widths, steps, calls = ([4, 4], 10, 3) if args.quick else ([24, 48], 1500, 25)

model = diffusion.unet((1, 8, 8), widths, classes=10)
algorithm = diffusion.algorithm(model, fu.optim.adam(fu.optim.warmup_cosine(5e-3, steps // 20, steps)))
params = fit(fit_key, algorithm, (x.view(-1, 1, 8, 8), y), steps=steps, batch_size=64).params

# Every set has the size and the labels of the test set.
labels = test_y.sort().values


def sample(**options):
    return diffusion.sample(model, params, sample_key, len(labels), labels, steps=calls, **options).flatten(1)


def gaussian(key, rows, n):
    centered = rows - rows.mean(0)
    return (rows.mean(0) + fu.random.normal(key, (n, len(rows))) @ centered / (len(rows) - 1) ** 0.5).clamp(0, 1)


counts = list(enumerate(labels.bincount().tolist()))
sets = {
    "training_rows": torch.cat([x[y == digit][:n] for digit, n in counts]),
    "gaussian": torch.cat([gaussian(fu.random.fold_in(sample_key, digit), x[y == digit], n) for digit, n in counts]),
    **{sampler: sample(sampler=sampler) for sampler in ("dpm_solver", "ddim", "ddpm")},
    "guidance_2": sample(guidance=2),
}
titles = {
    "training_rows": "Training images",
    "gaussian": "A Gaussian for each digit",
    "dpm_solver": "DPM-Solver",
    "ddim": "DDIM",
    "ddpm": "DDPM",
    "guidance_2": "DPM-Solver, guidance 2",
}

judge, metrics = SVC().fit(x, y), {}
figure, axes = plt.subplots(2, 3, figsize=(12.6, 6.4), layout="constrained", gridspec_kw={"wspace": 0.08})
for ax, (name, images) in zip(axes.flat, sets.items(), strict=True):
    support = fu.metrics.precision_recall(test_x, images)
    row = {"accuracy": judge.score(images, labels), "precision": support.precision, "recall": support.recall}
    metrics |= {f"{name}/{measure}": float(value) for measure, value in row.items()}
    print(f"{name:14}", *(f"{measure} {value:.3f}" for measure, value in row.items()), sep="  ")
    by_digit = torch.stack([images[labels == digit][:7] for digit in range(10)], 1)
    fu.plot.images(by_digit.reshape(-1, 8, 8), ax=ax).set_title(titles[name])
figure.savefig(args.out / "samples.png", dpi=100)
write_metrics(args.out, metrics)
