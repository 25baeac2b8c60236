"""Which features of distilgpt2 do sparse autoencoders find again from other seeds? Needs `transformers`.

One stream of activations, never stored, trains 8 seeds × 2 values of k. The last tenth of the text is held out.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import torch
from _activations import WINDOW, Reader
from _experiment import DATA, make_parser, print_metrics, training_on, write_metrics

import fnunsup as fu
from fnunsup.models import pca
from fnunsup.models import sparse_autoencoder as sae
from fnunsup.plot import COLORS

parser = make_parser(__doc__, quick="2 seeds, 64 latents and a few steps")
parser.add_argument(
    "--data",
    type=Path,
    default=DATA / "text/shakespeare.txt",
    help="a UTF-8 text file (default: $FNUNSUP_DATA/text/shakespeare.txt)",
)
parser.add_argument("--latents", type=int, default=1536, help="default: %(default)s")
parser.add_argument("--steps", type=int, default=700, help="of 512 tokens each (default: %(default)s)")
parser.add_argument("--lr", type=float, default=8e-3, help="the peak learning rate (default: %(default)s)")
args = parser.parse_args()
if not args.data.is_file():
    parser.error(f"no text at {args.data}; pass a file as --data")
_, sweep = training_on(args.device)
KS, THRESHOLD = (16, 32), 0.7
seeds, latents, steps, batch_size, windows = (
    (2, 64, 12, 64, 4) if args.quick else (8, args.latents, args.steps, 512, 128)
)

reader = Reader(args.data, args.device)
split = len(reader.tokens) * 9 // 10
if len(reader.tokens) - split <= WINDOW:
    parser.error(f"--data has {len(reader.tokens)} tokens, and more than {10 * WINDOW} are needed")
stream_key, sample_key, shown_key = fu.random.split(fu.random.key(0), 3)


def shuffled(key):
    """The activations of some windows of the training text, so mixed that a batch has few from each."""
    windows_key, order_key = fu.random.split(key)
    x, _ = reader.read(fu.random.randint(windows_key, (windows,), 0, split - WINDOW))
    return x[fu.random.permutation(order_key, len(x))]


def stream():
    for key in fu.random.split(stream_key, steps):
        yield from shuffled(key).split(batch_size)


sample = shuffled(sample_key).cpu()
test, places = reader.read(torch.arange(split, len(reader.tokens) - WINDOW, WINDOW)[:windows])
test, spread = test.cpu(), sample.var(0).mean().sqrt().item()


def model(k):
    return sae.Model(sample.shape[1], latents, k, divide_by=spread)


def make(k):
    rate = fu.optim.warmup_cosine(args.lr, steps // 20, steps, end=args.lr / 10)
    return sae.algorithm(model(k), fu.optim.adam(rate), dead_after=20_000)


runs = sweep(make, stream(), grid={"k": KS}, seeds=seeds, steps=steps, compile=not args.quick)


def explained(reconstruction):
    return 1 - ((reconstruction - test).square().mean() / test.var(0, correction=0).mean()).item()


def contexts(activations):
    """The text around the tokens at which a latent is largest, with the token in brackets."""
    for row in activations.topk(5).indices:
        before, token, after = reader.tokens[places[row] - 8 : places[row] + 4].tensor_split([8, 9])
        text = "{}[{}]{}".format(*map(reader.tokenizer.decode, (before, token, after)))
        yield f"  {activations[row]:5.1f}  {text!r}"


metrics, lines = {}, []
figure, ax = plt.subplots(figsize=(6, 4), layout="constrained")
for k, color in zip(KS, COLORS, strict=False):
    fitted = [run.params for run in runs if run.config["k"] == k]
    scores = {"variance_explained": [], "dead": []}
    for params in fitted:
        z = sae.encode(model(k), params, test)
        scores["variance_explained"].append(explained(spread * sae.decode(model(k), params, z)))
        scores["dead"].append(1 - z.any(0).double().mean().item())
    for name, values in scores.items():
        estimate = fu.stats.mean(values)
        metrics |= {f"k={k}/{name}{end}": x for end, x in zip(("", "/low", "/high"), estimate, strict=False)}
    components = pca.fit(sample, k)
    metrics[f"k={k}/pca_variance_explained"] = explained(
        pca.inverse_transform(components, pca.transform(components, test))
    )

    # Pairs of seeds share runs, so these figures get no interval.
    recurrence = fu.metrics.feature_recurrence([params.decoder for params in fitted], threshold=THRESHOLD)
    metrics[f"k={k}/found_by_another_seed"] = recurrence.share.item()
    metrics[f"k={k}/found_by_all_seeds"] = (recurrence.found == 1).double().mean().item()
    metrics[f"k={k}/cka_of_two_seeds"] = fu.metrics.linear_cka(
        sae.encode(model(k), fitted[0], test[::4]), z[::4], debiased=True
    ).item()
    ax.hist(recurrence.cosines.flatten(), 50, (0, 1), histtype="step", color=color, label=f"k = {k}")

    # A random choice, not the prettiest, of the last seed's features that recur most and fire often enough to show.
    found = torch.where((z > 0).sum(0) >= 5, recurrence.found[-1], -1)
    order = fu.random.permutation(shown_key, latents)
    for latent in order[found[order].argsort(descending=True, stable=True)[:10]].tolist():
        lines.append(f"k={k}, latent {latent}: found by {found[latent]:.0%} of the other seeds")
        lines += contexts(z[:, latent])

print(*lines, sep="\n")
print_metrics(metrics)
write_metrics(args.out, metrics)
(args.out / "contexts.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
ax.axvline(THRESHOLD, color="gray", linestyle=":")
ax.set(xlabel="Cosine with the closest feature of another seed (mean over seeds)", ylabel="Features of all seeds")
ax.legend()
figure.savefig(args.out / "recurrence.png", dpi=110)
