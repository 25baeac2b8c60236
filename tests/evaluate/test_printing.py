import torch

import fnunsup as fu
from fnunsup import evaluate

KEY = fu.random.key(0)
LABELS = torch.arange(40) % 2
X = LABELS[:, None] + torch.linspace(0, 0.1, 40)[:, None]


def test_a_probe_prints_its_scores_and_not_its_rows():
    scores = "accuracy=1.0000, balanced_accuracy=1.0000"
    pair = X, LABELS
    assert repr(evaluate.linear_probe(KEY, pair, pair, penalty=0.1)) == f"LinearProbe({scores}, penalty=0.1)"
    assert repr(evaluate.knn_probe(KEY, pair, pair, k=3)) == f"NeighborProbe({scores}, k=3, metric='euclidean')"


def test_clusterings_print_their_scores_and_not_their_labels():
    def rounded(key, x, k=None):
        return x[:, 0].round()

    found = evaluate.stability(KEY, X, method=rounded, resamples=3)
    assert repr(found) == "Stability(mean adjusted_rand=1.000 of 3 resamples, jaccard=[1.000, 1.000], failures=0)"
    lines = repr(evaluate.choose_k(KEY, X, [2], method=rounded, criteria=["silhouette"])).splitlines()
    assert (lines[0], len(lines)) == ("KComparison(best={'silhouette': 2})", 4)
