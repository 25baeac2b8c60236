"""Map the handwritten digits to two dimensions by every projection and embedding, with intervals over seeds.

A seed draws a sample of the images, which all methods share, and is also each method's key.
"""

import matplotlib.pyplot as plt
import pandas as pd
from _experiment import make_parser, write_metrics

import fnunsup as fu
from fnunsup.metrics import continuity, nearest_neighbors, trustworthiness
from fnunsup.models import (
    factor_analysis,
    ica,
    isomap,
    kernel_pca,
    lle,
    mds,
    nmf,
    pca,
    projection_pursuit,
    random_projection,
    tsne,
)
from fnunsup.plot import COLORS

args = make_parser(__doc__, quick="2 seeds of 100 images, in place of 5 of 500").parse_args()
seeds, rows = (2, 100) if args.quick else (5, 500)

distances = fu.metrics.pairwise_distances
METHODS = {
    "random projection": lambda key, x: random_projection.transform(random_projection.fit(key, x, 2), x),
    "PCA": lambda key, x: pca.transform(pca.fit(x, 2), x),
    "kernel PCA": lambda key, x: kernel_pca.transform(kernel_pca.fit(x, 2), x),
    "ICA": lambda key, x: ica.transform(ica.fit(key, x, 2), x),
    "projection pursuit": lambda key, x: projection_pursuit.transform(projection_pursuit.fit(key, x, 2), x),
    "factor analysis": lambda key, x: factor_analysis.transform(factor_analysis.fit(key, x, 2), x),
    "NMF": lambda key, x: nmf.fit(key, x, 2).codes,
    "classical scaling": lambda key, x: mds.classical(distances(x), 2),
    "metric scaling": lambda key, x: mds.fit(key, distances(x), restarts=1).embedding,
    "non-metric scaling": lambda key, x: mds.fit(key, distances(x), metric=False, restarts=1).embedding,
    "Isomap": lambda key, x: isomap.fit(x, neighbors=15).embedding,
    "LLE": lambda key, x: lle.fit(x, neighbors=15).embedding,
    "t-SNE": lambda key, x: tsne.fit(key, x).embedding,
}
SCORES = {
    "trustworthiness": lambda x, y, labels: trustworthiness(x, y),
    "continuity": lambda x, y, labels: continuity(x, y),
    "nearest-neighbour accuracy": lambda x, y, labels: (labels[nearest_neighbors(y, 1)[0][:, 0]] == labels).double(),
}

digits, records, failed = fu.data.digits(), [], dict.fromkeys(METHODS, 0)
maps, panels = plt.subplots(3, 5, figsize=(17, 10), layout="constrained")
for seed in range(seeds):
    sample_key, key = fu.random.split(fu.random.key(seed))
    x, labels = fu.tree.take(digits, fu.random.permutation(sample_key, len(digits.x))[:rows])
    for (name, method), ax in zip(METHODS.items(), panels.flat, strict=False):
        try:
            y = method(key, x.to(args.device)).cpu()
        except isomap.DisconnectedGraphError as error:
            print(f"{name} fails on seed {seed}: {error}")
            failed[name] += 1
            continue
        records.append({"method": name} | {score: float(fn(x, y, labels).mean()) for score, fn in SCORES.items()})
        if not ax.has_data():
            legend = fu.plot.embedding(y, labels, ax=ax).get_legend()
            legend.set_visible(False)
            ax.set_title(f"{name} (seed {seed})")
for ax in panels.flat[len(METHODS) :]:
    ax.set_axis_off()
panels.flat[len(METHODS)].legend(legend.legend_handles, range(10), title="digit", loc="center", ncols=2)
maps.savefig(args.out / "maps.png", dpi=90)

metrics, table = {f"{name}/failed": count for name, count in failed.items()}, {}
figure, axes = plt.subplots(1, len(SCORES), figsize=(13, 4.5), sharey=True, layout="constrained")
for name, own in pd.DataFrame(records).groupby("method", sort=False):
    for ax, score in zip(axes, SCORES, strict=True):
        mean, low, high = fu.stats.mean(own[score])
        metrics |= {f"{name}/{score}": mean, f"{name}/{score}/low": low, f"{name}/{score}/high": high}
        table.setdefault(name, {"seeds": len(own)})[score] = f"{mean:.3f} ± {high - mean:.3f}"
        ax.errorbar([mean], [name], xerr=high - mean, fmt="o", color=COLORS[0])
        ax.set_xlabel(score)
axes[0].invert_yaxis()
figure.suptitle(f"{rows} digits in two dimensions: means and 95% intervals over {seeds} seeds")
figure.savefig(args.out / "scores.png", dpi=110)
print(pd.DataFrame(table).T.to_string())
write_metrics(args.out, metrics)
