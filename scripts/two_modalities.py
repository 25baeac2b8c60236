"""Match the top halves of Fashion-MNIST's images with their bottom halves, by CLIP, SigLIP and linear CCA."""

import itertools

import matplotlib.pyplot as plt
import torch
from _experiment import make_parser, print_metrics, training_on, write_metrics

import fnunsup as fu
from fnunsup import nn
from fnunsup.models import clip

POOL, KS, LOSSES = 1000, [1, 5, 10], ["softmax", "sigmoid"]
CCA_GRID = {"ridge": [1e-8, 1e-6, 1e-4], "width": [32, 48, 64, 128], "power": [0, 1, 2, 4], "boost": [0, 0.5, 0.75, 1]}


def halves(images):
    return images[:, 0, :14].flatten(1), images[:, 0, 14:].flatten(1)


def recalls(z1, z2):
    """[direction, k]: the mean over disjoint pools of 1,000 pairs."""
    pools = zip(z1.split(POOL), z2.split(POOL), strict=True)
    return torch.stack([torch.stack(fu.metrics.recall_at_k(*pool, KS)) for pool in pools]).mean(0)


def cca(train, validation, grid):
    """The function that embeds pairs, and its settings, which are those with the best recall@1 on `validation`.

    Each of the first `width` canonical variates is weighted by ρ^power / (1 − ρ²)^boost, where ρ is its correlation.
    Rows then match by cosine.
    """
    means = [x.mean(0) for x in train]
    (first, across), (_, second) = (rows.chunk(2, 1) for rows in torch.cat(train, 1).double().T.cov().chunk(2))
    spectra = [torch.linalg.eigh(covariance) for covariance in (first, second)]

    def candidates():
        for ridge in grid["ridge"]:
            whiteners = [vectors * (values + ridge).rsqrt() for values, vectors in spectra]
            left, correlations, right = torch.linalg.svd(whiteners[0].T @ across @ whiteners[1])
            bases = whiteners[0] @ left, whiteners[1] @ right.T
            for width, power, boost in itertools.product(grid["width"], grid["power"], grid["boost"]):
                weights = correlations**power / (1 - correlations**2) ** boost
                settings = {"ridge": ridge, "width": width, "power": power, "boost": boost}
                yield [(basis * weights)[:, :width].float() for basis in bases], settings

    def project(bases, pairs):
        return [(x - mean) @ basis for x, mean, basis in zip(pairs, means, bases, strict=True)]

    bases, settings = max(candidates(), key=lambda own: recalls(*project(own[0], validation))[:, 0].mean())
    return lambda pairs: project(bases, pairs), settings


def model(loss):
    tower = nn.sequential(nn.linear(392, 512, bias=False), nn.batch_norm(512), nn.relu, nn.linear(512, 64))
    return clip.Model(tower, tower, loss)


def embed(run, pairs):
    own = model(run.config["loss"])
    return clip.encode(own, run.params, pairs[0]), clip.encode(own, run.params, pairs[1], tower="second")


def draw(path, runs, baseline, test):
    """The validation curves, and the bottom halves that one run ranks first for some top halves."""
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
    fu.plot.curves(runs, "val/recall@1", ax=left)
    left.axhline(baseline, color="gray", linestyle="--")
    left.set(title="Among 1,000 validation pairs (dashed: CCA)")
    tops, bottoms = fu.tree.take(test, slice(POOL))
    z1, z2 = embed(runs[0], (tops, bottoms))
    chosen = torch.cat([torch.arange(10)[None], (z1[:10] @ z2.T).topk(3).indices.T])
    fu.plot.images(torch.cat([tops[:10].expand(4, -1, -1), bottoms[chosen]], 2).view(-1, 28, 28), ax=right)
    right.set(title="Test images, then their tops with the three nearest bottoms")
    figure.savefig(path, dpi=110)


def main():
    parser = make_parser(__doc__, quick="a few steps and images", fashion_mnist=True)
    parser.add_argument("--steps", type=int, default=2000, help="training steps, of 256 pairs each")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    _, sweep = training_on(args.device)

    images, test = (part.x for part in fu.data.fashion_mnist(args.data))
    steps, seeds, grid = args.steps, args.seeds, CCA_GRID
    if args.quick:
        images, test, steps, seeds = images[:5000], test[:POOL], 30, 2
        grid = {name: values[-2:-1] for name, values in grid.items()}
    validation, train, test = halves(images[: 2 * POOL]), halves(images[2 * POOL :]), halves(test)

    def make(loss):
        return clip.algorithm(model(loss), fu.optim.adam(fu.optim.warmup_cosine(1e-2, steps // 20, steps)))

    watched = fu.tree.take(validation, slice(POOL))
    options = {"steps": steps, "batch_size": 256, "held_out": watched, "every": max(1, steps // 10)}
    runs = sweep(make, train, seeds=seeds, static={"loss": LOSSES}, **options)
    project, settings = cca(train, validation, grid)

    found = {loss: [recalls(*embed(run, test)) for run in runs if run.config["loss"] == loss] for loss in LOSSES}
    found["cca"] = [recalls(*project(test))]
    metrics = {"chance": 1 / POOL} | {f"cca/{name}": value for name, value in settings.items()}
    for method, own in found.items():
        table = torch.stack(own)  # [seed, direction, k]
        metrics |= {f"{method}/recall@{k}": value.item() for k, value in zip(KS, table.mean((0, 1)), strict=True)}
        first = table[..., 0]
        parts = [*first.mean(0), *first.mean(1).aminmax()]
        names = "top_to_bottom", "bottom_to_top", "worst_seed", "best_seed"
        metrics |= {f"{method}/recall@1/{name}": value.item() for name, value in zip(names, parts, strict=True)}
    print_metrics(metrics)
    write_metrics(args.out, metrics)
    draw(args.out / "retrieval.png", runs, recalls(*project(watched))[:, 0].mean(), test)


if __name__ == "__main__":
    main()
