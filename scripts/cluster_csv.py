"""Cluster the rows of a table by k-means, choose k, and report how stable the clusters are."""

import re
import statistics
from pathlib import Path

from _experiment import make_parser, write_metrics

import fnunsup as fu
from fnunsup.data import standardize

parser = make_parser(__doc__, quick="k up to 4 in place of 8, and few resamples")
parser.add_argument("csv", type=Path, help="a CSV, Excel or Parquet file; rows with a missing value get no cluster")
parser.add_argument("--text", nargs="+", default=[], help="columns to leave out, such as names, dates and IDs")
parser.add_argument("--keep", nargs="+", default=[], help="columns to cluster by, though they look like IDs")
parser.add_argument("--na-values", nargs="+", default=[], help="more marks of a missing value, such as -999")
parser.add_argument("--sheet", help="the name of a sheet, for a workbook that has several")
parser.add_argument("--skip", nargs="+", type=int, default=[], help="lines to leave out, from 1, such as totals")
parser.add_argument("--totals", choices=["refuse", "keep"], default="refuse", help="rows that are sums of others")
args = parser.parse_args()
largest, resamples = (4, 3) if args.quick else (8, 10)


def is_id(column):
    """Distinct whole numbers that count the rows, or whose name says that they are IDs."""
    named = re.search(r"(?i:(\b|_)(id|no|nr|index|key|code|serial)\b)|[a-z]I[dD]$", column.name)
    counts = len(column) >= 10 and column.max() - column.min() == len(column) - 1
    return (column % 1 == 0).all() and column.is_unique and bool(named or counts)


try:
    options = {name: getattr(args, name) for name in ("text", "na_values", "sheet", "skip", "totals")}
    table = fu.data.read_table(args.csv, **options)
except ValueError as error:
    parser.exit(1, f"{error}\nIn this script, --text leaves columns out; --help lists the other options.\n")
rows = table.drop(columns=args.text).reset_index(drop=True)  # row names may repeat
if ids := [name for name in rows if name not in args.keep and is_id(rows[name])]:
    print(f"Leaving out the IDs {ids}; --keep would cluster by them")
rows = rows.drop(columns=ids).dropna()
print(f"Clustering {len(rows)} of {len(table)} rows by the columns {list(rows)}")
x = standardize.transform(standardize.fit(rows), rows).to(args.device)

choice_key, check_key = fu.random.split(fu.random.key(0))
choice = fu.evaluate.choose_k(choice_key, x, range(1, largest + 1), resamples=resamples)
k = min(statistics.multimode(k for k in choice.best.values() if k is not None))  # a criterion may make no choice
stable = fu.evaluate.stability(check_key, x, k, labels=choice.labels[k], resamples=2 * resamples)
print(choice.table.round(3).to_string())
print(f"k = {k}, from {choice.best}")
print("Each cluster's Jaccard index over new resamples:", stable.jaccard.cpu().numpy().round(3))

write_metrics(args.out, {"k": k, "rows": len(rows), "adjusted_rand": float(stable.adjusted_rand.mean())})
clusters = rows.assign(cluster=stable.labels.cpu().numpy())["cluster"].astype("Int64")
table["cluster"] = clusters.reindex(range(len(table))).array
table.to_csv(args.out / "clusters.csv", index_label=[name or "row" for name in table.index.names])
fu.plot.k_comparison(choice)[0].figure.savefig(args.out / "choice.png", dpi=110)
