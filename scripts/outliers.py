"""The AUROC of each method of `anomaly.outliers` on ADBench's tables, beside the figures of Livernoche et al. (2024).

Their protocol: fit the first half of the normal rows, in the file's order, and score all other rows. The script first
checks that "knn" gives their KNN column to its last digit.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from _experiment import DATA, make_parser, write_metrics
from sklearn.metrics import roc_auc_score
from tqdm import tqdm

import fnunsup as fu
from fnunsup.anomaly import outliers

PUBLISHED = ["KNN", "LOF", "DTE-C"]

parser = make_parser(__doc__, quick="the two smallest files, two seeds and little training")
parser.add_argument(
    "--data",
    type=Path,
    default=DATA,
    help="a folder of .npz files and published.csv, or one that has those in adbench/ (default: $FNUNSUP_DATA)",
)
parser.add_argument("--seeds", type=int, default=5, help="default: %(default)s")
args = parser.parse_args()
folder = args.data / "adbench" if (args.data / "adbench").is_dir() else args.data
paths = sorted(folder.glob("*.npz"))
if not paths:
    parser.error(f"no .npz files in {folder}; pass a folder of ADBench's data sets as --data")
if args.seeds < 2:
    parser.error("--seeds must be at least 2, to give an interval")
if args.quick:
    paths, args.seeds = sorted(paths, key=lambda path: path.stat().st_size)[:2], 2
names = [path.stem for path in paths]


def auroc(path, method, seed=0):
    with np.load(path) as file:
        x, y = torch.tensor(file["X"].astype(float), device=args.device), file["y"].ravel()
    normal = np.flatnonzero(y == 0)
    train = normal[: round(len(normal) / 2)]
    test = np.setdiff1d(np.arange(len(y)), train)
    steps = 50 if args.quick and method == "dte" else None
    params = outliers.fit(fu.random.key(seed), x[train], method=method, steps=steps)
    return 100 * roc_auc_score(y[test], outliers.score(params, x[test]).cpu())


def with_interval(value, low, high):
    return f"{value:.2f}" + (f" ± {(high - low) / 2:.2f}" if high - low > 1e-9 else "")


listed = folder / "published.csv"
published = (pd.read_csv(listed, index_col=0) if listed.is_file() else pd.DataFrame(columns=PUBLISHED)).reindex(names)
knn = pd.Series([auroc(path, "knn") for path in paths], names)
checked = pd.DataFrame({"ours": knn, "published": published["KNN"].astype(float)}).dropna()
if len(wrong := checked[(checked["ours"] - checked["published"]).abs() > 0.005 + 1e-9]):
    sys.exit(f"The KNN column differs from {listed}, so the data or the protocol is not theirs:\n{wrong}")
print(f"KNN equals the published figure on {len(checked)} of {len(names)} sets, which is all that have one.")

# Each is [seeds, sets]. "knn" and "lof" draw nothing, so one fit stands for all seeds.
scores = {"knn": [knn] * args.seeds, "lof": [[auroc(path, "lof") for path in paths]] * args.seeds}
for method in "combined", "dte":
    seeds = tqdm(range(args.seeds), method, disable=None)
    scores[method] = [[auroc(path, method, seed) for path in paths] for seed in seeds]

table, metrics = pd.DataFrame(index=[*names, "mean"]), {"sets": len(names), "knn_reproduced": len(checked)}
for method in outliers.METHODS:
    by_seed = np.array(scores[method])
    estimate = fu.stats.mean(np.column_stack([by_seed, by_seed.mean(1)]))
    table[method] = list(map(with_interval, *estimate))
    for name, value, low, high in zip(table.index, *estimate, strict=True):
        metrics |= {f"{method}/{name}/auroc": value, f"{method}/{name}/low": low, f"{method}/{name}/high": high}
for method in PUBLISHED if len(checked) else ():
    table[f"published {method}"] = [*published[method], published[method].mean(skipna=False)]
print(f"AUROC in %, with 95% intervals over {args.seeds} seeds where the seed matters")
print(table.to_string(float_format="{:.2f}".format, na_rep="-"))
if len(means := published.mean(skipna=False).dropna()):
    print(f"The best mean of the {len(means)} published methods is {means.idxmax()}'s {means.max():.2f}.")
    metrics["published/best_mean"] = means.max()
table.to_csv(args.out / "table.csv")
write_metrics(args.out, metrics)
