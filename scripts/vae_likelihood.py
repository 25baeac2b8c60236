"""The test log-likelihood of an MLP VAE on dynamically binarised Fashion-MNIST, by importance sampling."""

import matplotlib.pyplot as plt
from _experiment import make_parser, print_metrics, training_on, write_metrics

import fnunsup as fu
from fnunsup.models import vae
from fnunsup.plot import COLORS

parser = make_parser(__doc__, quick="a few steps, and 100 test images", fashion_mnist=True)
parser.add_argument("--steps", type=int, default=7500, help="training steps, of 200 images each")
parser.add_argument("--samples", type=int, default=200, help="importance samples for each test image")
args = parser.parse_args()
fit, _ = training_on(args.device)
steps, samples, test_rows = (40, 20, 100) if args.quick else (args.steps, args.samples, None)

train_key, validation_key, test_key, weight_key, picture_key = fu.random.split(fu.random.key(0), 5)
everything, test = (part.x.flatten(1) for part in fu.data.fashion_mnist(args.data))
train = everything[:-1000]
validation = fu.random.bernoulli(validation_key, everything[-1000:]).float()
test = fu.random.bernoulli(test_key, test[:test_rows]).float()

# The networks work relative to the mean image, which saves the steps that learning it would take.
mean = train.mean(0).clamp(1e-5, 1 - 1e-5)
logits = mean.logit()


def about(mean, logits):
    plain = vae.mlp(784, [300, 300], 32, activation=fu.nn.silu)
    return plain._replace(
        encoder=fu.nn.sequential(lambda x: x - mean, plain.encoder),
        decoder=fu.nn.sequential(plain.decoder, lambda output: output + logits),
    )


model, trained = about(mean, logits), about(mean.to(args.device), logits.to(args.device))
optimizer = fu.optim.adam(fu.optim.warmup_cosine(3e-3, steps // 30, steps), b2=0.99)
algorithm = vae.algorithm(trained, optimizer, anneal=steps // 10, augment=fu.random.bernoulli, active_units=True)
run = fit(train_key, algorithm, train, held_out=validation, steps=steps, batch_size=200, every=max(1, steps // 20))

log_probs = vae.log_prob(model, run.params, weight_key, test, samples=samples)
usage = vae.usage(model, run.params, test)
metrics = {
    "test_log_likelihood": log_probs.mean(),
    "test_standard_error": log_probs.std() / len(test) ** 0.5,
    "test_elbo": vae.evaluate(model, run.params, weight_key, test)["elbo"].mean(),
    "validation_elbo": run.final("val/elbo"),
    "independent_pixels_log_likelihood": fu.objectives.log_likelihood(logits.expand_as(test), test, "bernoulli").mean(),
    "importance_samples": samples,
    "test_kl": usage.kl.sum(),
    "active_units": usage.active,
}
metrics = {name: float(x) for name, x in metrics.items()}
print_metrics(metrics)
write_metrics(args.out, metrics)

order = usage.kl.argsort(descending=True)
figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
left.plot(*run.curve("val/elbo"), color=COLORS[0], label="validation ELBO")
left.axhline(log_probs.mean(), color=COLORS[1], linestyle="--", label=f"final test log-likelihood, {samples} samples")
left.set(xlabel="step", ylabel="nats per image")
left.legend(loc="lower right")
right.bar(range(1, model.latent + 1), usage.kl[order], color=COLORS[0])
right.set(xlabel="latent dimension, by rank", ylabel="test KL (nats)", title=f"{usage.active} active units")
figure.savefig(args.out / "training.png", dpi=110)

pictures = {
    "Means of samples from the prior": vae.sample(model, run.params, picture_key, 49),
    "From one test image to another": vae.interpolate(model, run.params, test[:7], test[7:14], steps=7),
    "The 7 most used dimensions, from −3 to 3": vae.traverse(model, run.params, test[1:2], dimensions=order[:7]),
}
figure, axes = plt.subplots(1, 3, figsize=(13.6, 4.7), layout="constrained", gridspec_kw={"wspace": 0.08})
for ax, (title, images) in zip(axes, pictures.items(), strict=True):
    fu.plot.images(images.reshape(-1, 28, 28), columns=7, ax=ax).set_title(title)
figure.savefig(args.out / "samples.png", dpi=110)
