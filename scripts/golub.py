"""Biclusters of the leukaemia data of Golub et al. (1999), as reordered heat maps beside the known classes."""

from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import torch
from _experiment import DATA, make_parser, print_metrics, write_metrics
from sklearn.metrics import roc_auc_score

import fnunsup as fu
from fnunsup.models import fabia, spectral_biclustering
from fnunsup.plot import biclusters, heat_map

parser = make_parser(__doc__, quick="only the 300 genes that vary most")
parser.add_argument(
    "--data",
    type=Path,
    default=DATA,
    help="a CSV of genes by samples named like ALL_1, or a folder with tables/golub.csv (default: $FNUNSUP_DATA)",
)
args = parser.parse_args()
path = args.data / "tables" / "golub.csv" if args.data.is_dir() else args.data
if not path.is_file():
    parser.error(f"no data at {path}; pass the matrix `golub` of Bioconductor's multtest as --data")

table = fu.data.read_table(path)
classes = table.columns.str.split("_").str[0]  # only for judging: neither method sees them
x = fu.data.as_matrix(table, "--data")
if args.quick:
    x = x[x.var(1).argsort(descending=True)[:300]]
key = fu.random.key(0)

there = x.to(args.device)
checkerboard = fu.tree.map(torch.Tensor.cpu, spectral_biclustering.fit(key, there, (6, 2)))
factors = fu.tree.map(torch.Tensor.cpu, fabia.fit(key, there.T, 3))  # its rows are the observations
scores, found = fabia.transform(factors, x.T), fabia.biclusters(factors, x.T)

crossed = pd.crosstab(classes, checkerboard.column_labels.numpy(), rownames=["class"], colnames=["spectral cluster"])
print(crossed)
metrics = {
    "genes": len(x),
    "spectral/ari": float(fu.metrics.adjusted_rand(classes, checkerboard.column_labels)),
    "spectral/purity": crossed.max().sum() / len(classes),
}

figure, axes = plt.subplots(1, 4, figsize=(18, 7), width_ratios=[1.5, 1, 1, 1], layout="constrained")
centered = x - x.mean(1, keepdim=True)
options = {"column_classes": classes, "name": "log expression − gene's mean"}
biclusters(centered, checkerboard, ax=axes[0], **options).set(xlabel="samples, by cluster", ylabel="genes, by cluster")
axes[0].set_title("Spectral biclustering", y=1.13)
for i, ax in enumerate(axes[1:]):
    genes = factors.loadings[:, i].argsort(descending=True)
    genes = genes[found.columns[i, genes]]
    auc = roc_auc_score(classes == classes[0], scores[:, i])
    metrics |= {f"fabia/{i + 1}/genes": len(genes), f"fabia/{i + 1}/auc": max(auc, 1 - auc)}  # a sign is arbitrary
    ax.set_title(f"Sparse factor {i + 1}", y=1.13)
    if len(genes):
        heat_map(centered, row_order=genes, column_order=scores[:, i].argsort(), ax=ax, **options)
    ax.set(xlabel="samples, by score", ylabel="its genes, by loading")
figure.savefig(args.out / "heat_map.png", dpi=100)
print_metrics(metrics)
write_metrics(args.out, metrics)
