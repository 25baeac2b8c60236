"""The test log-likelihood of a VAE on dynamically binarised Fashion-MNIST, by importance sampling, over seeds."""

import matplotlib.pyplot as plt
import torch
from _experiment import end_search, make_parser, training_on, with_intervals, write_metrics

import fnunsup as fu
from fnunsup.models import vae
from fnunsup.plot import COLORS

parser = make_parser(__doc__, quick="a few steps, and 100 test images", fashion_mnist=True, search=True)
parser.add_argument("--steps", type=int, default=9000, help="training steps, of 400 images each")
parser.add_argument("--samples", type=int, default=500, help="importance samples for each test image")
args = parser.parse_args()
_, sweep = training_on(args.device)
steps, samples = 800 if args.search else args.steps, args.samples
steps, samples, seeds, test_rows = (40, 20, 2, 100) if args.quick else (steps, samples, 3, None)
LATENT, WIDTH = 24, 192

search_key, validation_key, test_key, weight_key, picture_key = fu.random.split(fu.random.key(0), 5)
everything, test = (part.x for part in fu.data.fashion_mnist(args.data))
train = everything[:-1000]
validation = fu.random.bernoulli(validation_key, everything[-1000:]).float()
test = fu.random.bernoulli(test_key, test[:test_rows]).float()

# The networks work relative to the mean image, which saves the steps that learning it would take.
mean = train.mean(0).clamp(1e-5, 1 - 1e-5)
logits = mean.logit()


def about(mean, logits):
    plain = vae.subpixel((1, 28, 28), WIDTH, LATENT)
    encoder = fu.nn.sequential(lambda x: x - mean, plain.encoder)
    return plain._replace(encoder=encoder, decoder=fu.nn.sequential(plain.decoder, lambda y: y + logits))


model, trained = about(mean, logits), about(mean.to(args.device), logits.to(args.device))


def experiment(lr=0.012, annealed=0.58):  # of the two best in --search, the one with the lower rate
    schedule = fu.optim.warmup_cosine(lr, steps // 20, steps)
    optimizer = fu.optim.muon(schedule, momentum=0.9, weight_decay=0.04, ns_steps=3, adjust_lr="match_rms_adamw")
    return vae.algorithm(trained, optimizer, anneal=annealed * steps, augment=fu.random.bernoulli)


options = {"held_out": validation, "steps": steps, "batch_size": 400, "every": steps // 20}
if args.search:
    ranges = {"lr": fu.search.log_uniform(5e-3, 2e-2), "annealed": fu.search.uniform(0.1, 0.7)}
    runs = sweep(experiment, train, seeds=[100], grid=fu.search.sample(search_key, 4, **ranges), **options)
    end_search(args.out, runs, lambda run: vae.log_prob(model, run.params, weight_key, validation, samples=50).mean())
runs = sweep(experiment, train, seeds=seeds, **options)

log_probs = torch.stack([vae.log_prob(model, run.params, weight_key, test, samples=samples) for run in runs])
usages = [vae.usage(model, run.params, test) for run in runs]
scores = {
    "test_log_likelihood": log_probs.mean(1).tolist(),
    "test_standard_error": log_probs.mean(0).std() / len(test) ** 0.5,
    "test_elbo": [vae.evaluate(model, run.params, weight_key, test)["elbo"].mean() for run in runs],
    "validation_elbo": [run.final("val/elbo") for run in runs],
    "independent_pixels_log_likelihood": fu.objectives.log_likelihood(logits.expand_as(test), test, "bernoulli").mean(),
    "importance_samples": samples,
    "test_kl": [usage.kl.sum() for usage in usages],
    "active_units": [usage.active for usage in usages],
}
write_metrics(args.out, with_intervals(scores))

params, usage = runs[0].params, usages[0]
order = usage.kl.argsort(descending=True)
figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
fu.plot.curves(runs, "val/elbo", ax=left).set(ylabel="validation ELBO (nats per image)")
right.bar(range(1, LATENT + 1), usage.kl[order], color=COLORS[0])
right.set(xlabel="latent dimension, by rank", ylabel="test KL (nats)", title=f"Seed 0: {usage.active} active units")
figure.savefig(args.out / "training.png", dpi=110)

pictures = {
    "Means of samples from the prior": vae.sample(model, params, picture_key, 49),
    "From one test image to another": vae.interpolate(model, params, test[:7], test[7:14], steps=7),
    "The 7 most used dimensions, from −3 to 3": vae.traverse(model, params, test[1:2], dimensions=order[:7]),
}
figure, axes = plt.subplots(1, 3, figsize=(13.6, 4.7), layout="constrained", gridspec_kw={"wspace": 0.08})
for ax, (title, images) in zip(axes, pictures.items(), strict=True):
    fu.plot.images(images.reshape(-1, 28, 28), columns=7, ax=ax).set_title(title)
figure.savefig(args.out / "samples.png", dpi=110)
