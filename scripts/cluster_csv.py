"""Cluster the rows of a CSV file by k-means, choose k, and report how stable the clusters are."""

import argparse
import json
from pathlib import Path

import fnunsup as fu

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("csv", type=Path, help="a table of numbers; rows with a missing value get no cluster")
parser.add_argument("--text", nargs="+", default=[], help="columns to leave out, such as names")
parser.add_argument("--quick", action="store_true", help="k up to 4 in place of 8, and few resamples")
parser.add_argument("--out", type=Path, default=Path("out/cluster_csv"), help="folder for the labels and the report")
args = parser.parse_args()

table = fu.data.read_table(args.csv, text=args.text)
rows = table.drop(columns=args.text).dropna()
x = fu.data.standardize.transform(fu.data.standardize.fit(rows), rows)
choice_key, check_key = fu.random.split(fu.random.key(0))
choice = fu.evaluate.choose_k(choice_key, x, range(1, 5 if args.quick else 9), resamples=3 if args.quick else 10)
votes = [k for k in choice.best.values() if k is not None]  # a criterion may make no choice
k = max(sorted(votes), key=votes.count)
stable = fu.evaluate.stability(check_key, x, k, labels=choice.labels[k], resamples=3 if args.quick else 20)
print(choice.table.round(3).to_string(), f"k = {k}, from {choice.best}, on {len(rows)} of {len(table)} rows", sep="\n")
print("Each cluster's Jaccard index over new resamples:", stable.jaccard.numpy().round(3))

args.out.mkdir(parents=True, exist_ok=True)
clusters = rows.assign(cluster=stable.labels)["cluster"].astype("Int64").reindex(table.index)
clusters.to_csv(args.out / "clusters.csv", index_label="row")
fu.plot.k_comparison(choice)[0].figure.savefig(args.out / "choice.png", dpi=110)
metrics = {"k": k, "rows": len(rows), "adjusted_rand": float(stable.adjusted_rand.mean())}
(args.out / "metrics.json").write_text(json.dumps(metrics))
