import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.cluster import AgglomerativeClustering, KMeans, kmeans_plusplus
from torch.func import grad, jvp, vmap

import fnunsup as fu
from fnunsup import _distances
from fnunsup.models import ConvergenceWarning, kmeans
from fnunsup.models.kmeans import _tally
from fnunsup.models.kmeans._search import _draw_op, _merged
from fnunsup.objectives import kmeans_j, nearest_center
from tests.helpers import ROOT, assert_close, assert_equal, blobs, normal, run_script

KEY = fu.random.key(0)


def column(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype)[:, None]


def squared_distances(centers, x):
    return (x.double()[:, None] - centers.double()).square().sum(2)


def lloyd_by_differences(centers, x, steps):
    centers, history = centers.double(), []
    for _ in range(steps):
        distances, labels = squared_distances(centers, x).min(1)
        centers = torch.stack([x[labels == i].double().mean(0) for i in range(len(centers))])
        history.append(distances.mean())
    return centers, torch.stack(history)


def steps_from(centers, x, steps):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        return kmeans.fit(KEY, x, centers.shape[-2], init=centers, steps=steps)


def test_lloyd_agrees_with_scikit_learn():
    x = blobs(300, 4, k=6, spread=1.0)[0].double()
    for steps in (1, 3, 100):
        peer = KMeans(6, init=x[:6].numpy(), n_init=1, max_iter=steps, tol=0).fit(x.numpy())
        params = steps_from(x[:6], x, steps)
        assert_close(params.centers, torch.from_numpy(peer.cluster_centers_), rtol=1e-10, atol=1e-12)
        assert kmeans.assign(params, x).tolist() == peer.labels_.tolist()
        assert kmeans.cost(params, x).item() == pytest.approx(peer.inertia_, rel=1e-10)


def test_labels_and_cost_belong_to_the_centres_that_are_returned():
    x = column(0, 2, 3, 10, 11)
    params = steps_from(column(0, 2), x, 1)
    assert_equal(params.centers, column(0, 6.5))
    assert kmeans.assign(params, x).tolist() == [0, 0, 0, 1, 1]
    assert kmeans.cost(params, x) == 45.5


def test_the_best_start_is_judged_after_its_last_step():
    x = column(0, 1, 10, 11)
    assert kmeans.cost(steps_from(torch.stack([column(0, 1), column(-20, 31)]), x, 1), x) == 1


def test_starts_may_be_a_list_as_for_mixtures():
    x, starts = column(0, 1, 10, 11, 20, 21), [kmeans.Params(column(0, 1, 15.5)), column(0, 10, 20)]
    assert kmeans.cost(kmeans.fit(KEY, x, 3, init=starts), x) == 1.5


def test_an_empty_cluster_moves_to_a_row():
    x = column(0, 1, 10, 11)
    for steps in (1, 300):
        params = steps_from(column(0, 10, 99), x, steps)
        assert params.centers[2] in x
        assert kmeans.cost(params, x) == 0.5


def test_several_empty_clusters_take_the_farthest_rows_of_any_block():
    x = normal(0, 300_000, 2)
    x[[290_000, 5, 140_000]] = torch.tensor([[30.0, 0], [0, 20], [-10, 0]])
    centers = steps_from(torch.tensor([[99.0, 99], [0, 0], [0, 0], [-99, 99]]), x, 1).centers
    assert_equal(centers[[0, 2, 3]], x[[290_000, 5, 140_000]])
    assert_close(centers[1], x[x.norm(dim=1) < 9].mean(0))


@pytest.mark.parametrize("x", [column(0.1, 0.1, 0.1, 0.1), column(4, 4, 9, 9), column(1, 2, 3)])
def test_no_more_distinct_rows_than_centres(x):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        params = kmeans.fit(KEY, x, 3)
    assert set(params.centers.flatten().tolist()) == set(x.flatten().tolist())
    assert kmeans.cost(params, x) == 0


@pytest.mark.parametrize("algorithm", [kmeans.online(2), kmeans.algorithm(2, rate=0.5)])
def test_a_centre_absent_from_a_minibatch_stays(algorithm):
    state = algorithm.init(KEY, column(0, 2, 49, 51), kmeans.Params(column(1, 50)))
    for _ in range(3):
        state, _ = algorithm.step(KEY, state, column(0, 2))
        assert_equal(state.params.centers, column(1, 50))


def test_minibatches_repair_a_centre_that_no_row_wants():
    x, start = column(0, 1, 10, 11, 20, 21), kmeans.Params(column(0, 15, 999))
    state, _ = fu.unroll(KEY, kmeans.algorithm(3, rate=0.3), x, steps=40, batch_size=3, params=start)
    assert (state.params.centers.sort(0).values - column(0.5, 10.5, 20.5)).abs().max() <= 0.5


@pytest.mark.parametrize("batch_size", [1, 10])
def test_online_centres_are_the_means_of_the_rows_that_they_won(batch_size):
    x = blobs(60, spread=1.0)[0] + 1e5  # where float32 centres alone would lose the small updates
    algorithm, centers, won = kmeans.online(3), x[:3].double(), [[], [], []]
    state = algorithm.init(KEY, x, kmeans.Params(x[:3]))
    for batch in x.flip(0).split(batch_size):
        state, _ = algorithm.step(KEY, state, batch)
        for row, label in zip(batch.double(), squared_distances(centers, batch).argmin(1), strict=True):
            won[label].append(row)
            centers[label] = torch.stack(won[label]).mean(0)
    assert_equal(state.params.centers, centers.float())


def test_a_rate_is_the_share_of_the_newest_batch():
    algorithm = kmeans.algorithm(1, rate=0.25)
    state = algorithm.init(KEY, column(0, 2, 8, 10))
    for batch in column(0, 2), column(8, 10):
        state, _ = algorithm.step(KEY, state, batch)
    assert state.params.centers.item() == 0.75 * 1 + 0.25 * 9


def test_squared_distances_at_an_offset_and_of_unsigned_integers():
    x = torch.arange(30.0)[:, None] + 30000
    assert kmeans_j(x[:1], x)[:4].tolist() == [0, 1, 4, 9]
    assert nearest_center(x, x).tolist() == list(range(30))
    assert kmeans_j(column(30, dtype=torch.uint8), column(10, dtype=torch.uint8)).item() == 400
    assert nearest_center(column(5, 1, 3, 3), column(2, 3, 4)).tolist() == [1, 2, 0]


def awkward(name):
    x, sides = blobs(2048, 64, k=8, spread=0.3)[0], (torch.arange(2048) % 2)[:, None]
    return {
        "plain": x,
        "offset": x + 1e6,
        "tiny": x * 1e-25,
        "huge": x * 1e25,
        "far groups": 0.01 * x + 1e4 * sides,
        "groups at middle distance": x + 12 * sides,
        "a tiny group beside a far one": torch.where(sides == 0, 1e-6 * x, 1e3 * x + 1e9),
        "an outlier": torch.cat([x[:1] + 1e15, x[1:]]),
        "uint8": (30 * x + 128).clamp(0, 255).byte(),
        "bool": x > 0,
        "float16": (300 * x).half(),
    }[name]


AWKWARD = [
    *("plain", "offset", "tiny", "huge", "far groups", "groups at middle distance"),
    *("a tiny group beside a far one", "an outlier", "uint8", "bool", "float16"),
]


@pytest.mark.parametrize("name", AWKWARD)
def test_the_float32_product_gets_the_float64_answer(name, monkeypatch):
    monkeypatch.setattr(_distances, "_PAIRS", 1500)
    x = awkward(name)
    assert _distances._float32_pays(x[None], 8)
    starts = torch.stack([x[:8], x[:16:2].flip(0)]).float()
    starts[1, :3] = x[1:6:2]

    def start(config):
        return kmeans.Params(starts[config["seed"]])

    runs = fu.sweep(lambda: kmeans.algorithm(8), x, seeds=2, params=start, steps=3, progress=False)
    for run, first in zip(runs, starts, strict=True):
        centers, history = lloyd_by_differences(first, x, 3)
        assert_close(run.history["j"], history, rtol=1e-5, atol=0)
        distances, labels = squared_distances(centers, x).min(1)
        spreads = torch.stack([distances[labels == i].mean().div(64).sqrt() for i in range(8)])[:, None]
        assert ((run.params.centers - centers).abs() <= 1e-5 * spreads + 1.2e-7 * centers.abs()).all()
        assert_equal(kmeans.assign(run.params, x), squared_distances(run.params.centers, x).argmin(1))


def test_the_mean_of_many_repeated_values_does_not_drift():
    x = torch.tensor([[0.7, 0.1], [1.3, 0.3], [-0.7, -0.1], [-1.3, -0.3]]).repeat(75_000, 1)
    assert _distances._float32_pays(x[None], 2)
    assert_close(steps_from(2 * x[[0, 2]], x, 1).centers, torch.tensor([[1, 0.2], [-1, -0.2]]), rtol=1e-6, atol=0)


def test_close_calls_are_settled_in_float64():
    centers = normal(0, 8, 64, dtype=torch.float64)
    x = normal(1, 4096, 64, dtype=torch.float64)
    across = (centers[0] - centers[1]) / (centers[0] - centers[1]).norm()
    for rows in (40, 4096):  # few enough for differences, and enough for a second product
        x[:rows] = centers[:2].mean(0) + x[:rows] - (x[:rows] @ across)[:, None] * across
        assert_equal(nearest_center(centers, x.float()), squared_distances(centers, x.float()).argmin(1))


def test_reduced_precision_products_are_not_used():
    x = awkward("plain")
    with torch.autocast("cpu", torch.bfloat16):
        labels = nearest_center(x[:8], x)
    assert_equal(labels, squared_distances(x[:8], x).argmin(1))


def test_a_run_on_the_float32_path_keeps_its_bits_beside_any_other():
    x = awkward("plain")
    beside = [torch.stack([other, x[:8]]) for other in (x[8:16], x[8:16] * torch.nan, x[:1].expand(8, -1) + 1e9)]

    def step(centers):
        return fu.unroll(KEY, kmeans.algorithm(8), x, steps=1, params=kmeans.Params(centers))

    healthy, failed, tied = map(vmap(step), beside)
    assert failed[1]["j"][0].isnan()
    assert_equal([fu.tree.take(failed, 1), fu.tree.take(tied, 1)], [fu.tree.take(healthy, 1)] * 2)


def test_nested_vmap_over_data_and_keys_equals_a_loop():
    sets, keys = normal(0, 2, 40, 3), fu.random.split(KEY, 3)

    def run(key, x):
        return fu.unroll(key, kmeans.algorithm(4), x, steps=2)

    looped = fu.tree.stack([fu.tree.stack([run(key, x) for key in keys]) for x in sets])
    assert_close(vmap(vmap(run, (0, None)), (None, 0))(keys, sets), looped)
    assert_close(vmap(vmap(run, (None, 0)), (0, None))(keys, sets), fu.tree.map(lambda x: x.transpose(0, 1), looped))


def test_the_objective_has_the_textbook_gradient():
    by_centers, by_rows = grad(lambda *both: kmeans_j(*both).sum(), (0, 1))(column(1, 9), column(1, 3, 10))
    assert_equal((by_centers, by_rows), (column(-4, -2), column(0, 4, 2)))


@pytest.mark.parametrize("batch_size", [None, 10])
def test_derivatives_through_unroll_match_finite_differences(batch_size):
    x, direction = blobs(30)[0].double(), normal(5, 30, 3, dtype=torch.float64)

    def outcome(t, key=KEY):
        algorithm = kmeans.algorithm(3, rate=batch_size and 0.5 + t)
        state, history = fu.unroll(key, algorithm, x + t * direction, steps=3, batch_size=batch_size)
        return history["j"].sum() + state.params.centers.square().sum()

    zero, keys = torch.zeros((), dtype=torch.float64), torch.stack([KEY, KEY])
    slope = (outcome(zero + 1e-6) - outcome(zero - 1e-6)) / 2e-6
    curvature = (grad(outcome)(zero + 1e-6) - grad(outcome)(zero - 1e-6)) / 2e-6
    assert_close(vmap(grad(outcome), (None, 0))(zero, keys), slope.expand(2))
    assert_close(grad(lambda t: vmap(outcome, (None, 0))(t, keys).mean())(zero), slope)
    with torch.no_grad():  # which forward mode ignores
        assert_close(jvp(outcome, (zero,), (zero + 1,))[1], slope)
    assert_close(grad(grad(outcome))(zero), curvature)


def test_plus_plus_keeps_the_better_of_two_weighted_draws():
    x = column(0, 2, 3, 7)
    seeds = vmap(lambda key: kmeans.plus_plus(key, x, 2).centers[:, 0])(fu.random.split(KEY, 8000))
    distances, wanted = squared_distances(x, x), torch.zeros(4, 4)
    for first, a, b in torch.cartesian_prod(*[torch.arange(4)] * 3).tolist():
        second = min(a, b, key=lambda row: distances[[first, row]].amin(0).sum())
        wanted[first, second] += distances[first, a] * distances[first, b] / distances[first].sum() ** 2 / 4
    got = (seeds[:, None, None] == torch.cartesian_prod(x[:, 0], x[:, 0]).view(4, 4, 2)).all(3).float().mean(0)
    assert_close(got, wanted, rtol=0, atol=0.015)


def test_plus_plus_is_as_good_as_scikit_learns():
    x = blobs(600, 4, k=20)[0]
    ours = vmap(lambda key: kmeans_j(kmeans.plus_plus(key, x, 20).centers, x).sum())(fu.random.split(KEY, 60))
    peer = [kmeans_j(torch.tensor(kmeans_plusplus(x.numpy(), 20, random_state=i)[0]), x).sum() for i in range(60)]
    assert ours.mean().item() == pytest.approx(np.mean(peer), rel=0.05)


def test_plus_plus_takes_distinct_rows_of_far_groups():
    x = torch.cat([1e-6 * normal(0, 10, 2), 1e3 * normal(1, 11, 2) + 1e9])
    assert len(kmeans.plus_plus(KEY, x, 21).centers.unique(dim=0)) == 21


def test_a_rare_cluster_that_the_sample_misses_is_found():
    x = torch.cat([normal(0, 150_000, 1), normal(1, 150_000, 1) + 50, column(5000)])
    for options in {"restarts": 1, "search": False}, {"init": column(-1, 1, 50), "search": True}:
        assert_close(kmeans.fit(KEY, x, 3, **options).centers.sort(0).values, column(0, 50, 5000), atol=0.1)


def test_the_search_leaves_a_minimum_that_holds_lloyd():
    x, start = column(0, 1, 10, 11, 20, 21), column(0, 1, 15.5)
    assert kmeans.cost(kmeans.fit(KEY, x, 3, init=start), x) == 101
    assert kmeans.cost(kmeans.fit(KEY, x, 3, init=start, search=True), x) == 1.5


def test_the_defaults_find_every_cluster_of_a_grid():
    truth = 7 * torch.cartesian_prod(torch.arange(7.0), torch.arange(7.0))
    x = truth.repeat(20, 1) + normal(0, 980, 2)
    best = kmeans.cost(kmeans.fit(KEY, x, 49, init=truth), x)
    assert kmeans.cost(kmeans.fit(KEY, x, 49, restarts=1, search=False), x) > 1.1 * best
    assert kmeans.cost(kmeans.fit(KEY, x, 49, restarts=1), x) < 1.001 * best


def test_arrays_frames_and_integers():
    x = (10 * blobs(30)[0] + 128).byte()
    wanted = kmeans.fit(KEY, x.float(), 3)
    for same in x, x.numpy(), pd.DataFrame(x.numpy()), np.asfortranarray(x.numpy().astype(np.uint16)):
        assert_equal(kmeans.fit(KEY, same, 3), wanted)
        assert_equal(kmeans.assign(wanted, same), kmeans.assign(wanted, x))
    assert kmeans.fit(KEY, x.double(), 3).centers.dtype == torch.float64


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: kmeans.fit(KEY, x, 10), "`k` is 10, but the data has only 9 rows"),
        (lambda x: kmeans.fit(KEY, x, 0), "`k` must be at least 1"),
        (lambda x: kmeans.fit(KEY, x, 2, restarts=0), "`restarts` must be at least 1"),
        (lambda x: kmeans.fit(KEY, x / 0, 2), "`x` has NaN"),
        (lambda x: kmeans.fit(KEY, x, 2, init=x[:3]), r"`init` must be \[k, features\] = \[2, 3\]"),
        (lambda x: kmeans.fit(KEY, x, 2, init=x[:2] / 0), "`init` has NaN"),
        (lambda x: kmeans.fit(0, x, 2, init=x[:2]), "`key` must come from"),
        (lambda x: kmeans.assign(kmeans.Params(x[:2]), x[:, :2]), "has 2 features, but the model has 3"),
        (lambda x: kmeans.algorithm(2, rate=1.5), "`rate` must be in"),
        (lambda x: fu.unroll(KEY, kmeans.algorithm(2), x, steps=1, batch_size=4), "use `kmeans.online`"),
        (lambda x: fu.unroll(KEY, kmeans.split_merge(2), x, steps=1, batch_size=4), "leave out `batch_size`"),
        (lambda x: fu.unroll(KEY, kmeans.algorithm(2), x, steps=1, params=x[:2]), "must be kmeans.Params"),
        (lambda x: fu.unroll(KEY, kmeans.algorithm(2), x, steps=1, params=kmeans.Params(x)), r"must be \[2, f"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(normal(0, 9, 3))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "k", "best"), [("s1", 15, 8.917650e12), ("a3", 50, 2.8937415e10), ("unbalance", 8, 2.1449206e11)]
)
def test_the_defaults_solve_the_benchmark_sets(real_data, name, k, best):
    x = np.loadtxt(real_data / "clustering" / f"{name}.data.gz", dtype=np.float32)
    costs = [kmeans.cost(kmeans.fit(fu.random.key(seed), x, k), x) for seed in range(10)]
    assert sum(abs(j / best - 1) < 1e-3 for j in costs) == 10


CAPPED_FIT = """
import re, resource, sys
import numpy as np
import fnunsup as fu
from fnunsup.models import kmeans

x = np.load(sys.argv[1], mmap_mode="r")
kmeans.fit(fu.random.key(0), x[:600], 4, restarts=2)  # libraries and threads take their memory now
used = 1024 * int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1])
resource.setrlimit(resource.RLIMIT_DATA, (used + x.nbytes // 4,) * 2)
print(float(kmeans.cost(kmeans.fit(fu.random.key(0), x, 4, restarts=3, search=False), x)) / x.size)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="caps the heap as Linux does")
@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_a_mapped_file_four_times_the_room_on_the_heap(tmp_path, dtype):
    tile = (5 * blobs(4096, 256, k=4)[0] + 128).round().numpy().astype(dtype)
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", dtype, ((384 << 20) // tile[0].nbytes, 256))
    x.reshape(-1, *tile.shape)[:] = tile
    x.flush()
    done = subprocess.run([sys.executable, "-c", CAPPED_FIT, x.filename], capture_output=True, text=True, cwd=ROOT)
    (tmp_path / "x.npy").unlink()
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) == pytest.approx(tile.reshape(-1, 4, 256).astype(float).var(0).mean(), rel=1e-4)


@pytest.mark.slow
def test_the_benchmark_reaches_the_objective_of_its_peers(fashion_folder, tmp_path):
    pytest.importorskip("faiss")
    metrics = run_script("bench/classical.py", tmp_path, "--quick", "--works", "kmeans-components")
    ours, peer = (metrics[f"kmeans-components/{name}/objective"] for name in ("fnunsup", "scikit-learn lloyd"))
    assert ours == pytest.approx(peer, rel=1e-4)


def test_hand_built_params_may_be_arrays_and_are_checked():
    x, params = column(0, 1, 10), kmeans.Params(np.array([[0.0], [9.0]]))
    assert kmeans.assign(params, x).tolist() == [0, 0, 1]
    assert kmeans.cost(params, x) == 2
    for wrong, message in [
        (kmeans.Params(column(torch.nan, 9)), "`params.centers` has NaN"),
        (kmeans.Params(torch.zeros(2)), "`params.centers` must be"),
        (column(0, 9), "kmeans.Params"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            kmeans.assign(wrong, x)


def test_large_unsigned_integers_keep_their_digits():
    x = np.array([[0], [2], [20], [22]], "u4") + 4_000_000_000
    assert sorted(kmeans.fit(fu.random.key(0), x, 2).centers.flatten().tolist()) == [4e9 + 1, 4e9 + 21]


@pytest.mark.parametrize("seed", range(3))
def test_seeding_finds_a_cluster_too_rare_for_its_sample(seed):
    x = torch.cat([normal(0, 100_000, 2), 500 + normal(2, 3, 2), 20 + normal(1, 100_000, 2)])
    centers = kmeans.plus_plus(fu.random.key(seed), x, 3).centers
    assert_close(centers[:, 0].sort().values, torch.tensor([0.0, 20, 500]), atol=5)


@pytest.mark.parametrize("k", [33, 47, 100])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_many_centres_get_the_labels_of_differences_and_the_lowest_index_wins_a_tie(k, dtype):
    x = (2 * normal(0, 8000, 4)).round().to(dtype)
    assert_equal(nearest_center(x[:k], x), squared_distances(x[:k], x).argmin(1))


@pytest.mark.parametrize(("kept", "wide"), [(0, 64), (0, 128), (1 << 23, 128)])
@pytest.mark.parametrize("dtype", [None, torch.float64])
@pytest.mark.parametrize("name", AWKWARD)
def test_fit_takes_the_float64_steps(name, dtype, kept, wide, monkeypatch):
    monkeypatch.setattr(_tally, "_WIDE", wide)
    monkeypatch.setattr(_distances, "_PAIRS", 1500)
    monkeypatch.setattr(_tally, "_KEPT_ELEMENTS", kept)
    x = awkward(name).to(dtype or awkward(name).dtype)
    start = x[:8].to(dtype or torch.float32)
    wanted = lloyd_by_differences(start, x, 4)[0]
    distances, labels = squared_distances(wanted, x).min(1)
    spreads = torch.stack([distances[labels == i].mean().div(64).sqrt() for i in range(8)])[:, None]
    rounding = 1e-14 if dtype else 1.2e-7
    assert ((steps_from(start, x, 4).centers - wanted).abs() <= 1e-5 * spreads + rounding * wanted.abs()).all()


@pytest.mark.parametrize("kept", [0, 1 << 25])
def test_a_tally_follows_any_centres_and_any_number_of_them(kept, monkeypatch):
    monkeypatch.setattr(_distances, "_PAIRS", 1500)
    monkeypatch.setattr(_distances, "_TILE", 256 * 80)  # two runs of 40 centres
    monkeypatch.setattr(_tally, "_KEPT_LABELS", kept)
    x = (3 * normal(0, 1200, 3)).round() + 1e3  # with many ties
    tally = _tally.DenseTally(x, 3, 5)
    for i, (runs, k) in enumerate([(3, 5), (3, 40), (3, 6), (2, 6), (2, 1), (2, 9)]):
        tally = tally.split([2, 0])[0] if i == 3 else tally
        centers = x[i : i + runs * k].double().view(runs, k, 3)
        for own, (counts, residuals, cost) in zip(centers, zip(*tally(centers), strict=True), strict=True):
            distances, labels = squared_distances(own, x).min(1)
            members = torch.eye(k, dtype=torch.float64)[labels].T
            assert_close((counts, residuals, cost), (members.sum(1), members @ (x - own[labels]), distances.sum()))


def test_float32_sums_leave_nothing_behind_in_a_tight_cluster(monkeypatch):
    monkeypatch.setattr(_tally, "_KEPT_ELEMENTS", 0)
    x = torch.cat([1e-6 * normal(0, 20, 128), 3 + normal(1, 2000, 128)])
    start = torch.tensor([[1.0], [4.7]]).expand(2, 128)  # the first wins part of the broad cluster, then loses it
    assert _tally.DenseTally(x, 1, 2).coarse
    assert 20 < (squared_distances(start, x).argmin(1) == 0).sum() < 500
    assert_close(steps_from(start, x, 20).centers[0], x[:20].mean(0), rtol=0, atol=1e-11)


def test_restarts_start_and_end_as_the_runs_of_a_sweep():
    x, stop = blobs(400, k=9, spread=1.5)[0].double(), fu.plateau("j", "min", tol=0)
    seeds = fu.random.split(KEY, 10).tolist()
    runs = fu.sweep(lambda: kmeans.algorithm(6), x, seeds=seeds, steps=300, stop=stop, progress=False)
    assert len({round(j, 6) for j in runs.scores("j")}) > 3
    assert_close(kmeans.fit(KEY, x, 6, search=False), runs.best("j", "min").params)


def test_hopeless_restarts_end_early_only_if_a_search_may_follow(monkeypatch):
    x, passes, call = normal(0, 1500, 2), [], _tally.DenseTally.__call__
    monkeypatch.setattr(_tally.DenseTally, "__call__", lambda self, own: passes.append(len(own)) or call(self, own))
    monkeypatch.setattr(kmeans, "_searched", lambda *args: None)
    keys = fu.random.split(KEY, 4)
    raced, raced_passes = sum(kmeans.cost(kmeans.fit(key, x, 12), x) for key in keys), sum(passes)
    whole = sum(kmeans.cost(kmeans.fit(key, x, 12, search=False), x) for key in keys)
    assert raced_passes < 0.85 * (sum(passes) - raced_passes)
    assert raced < 1.002 * whole


@pytest.mark.parametrize(
    ("options", "searches"), [({}, False), ({"search": True}, True), ({"restarts": 2}, True), ({"k": 1}, False)]
)
def test_the_search_is_skipped_by_default_when_restarts_agree(options, searches, monkeypatch):
    calls = []
    monkeypatch.setattr(kmeans, "_searched", lambda *args: calls.append(args))
    kmeans.fit(KEY, blobs(90)[0], **{"k": 3, **options})
    assert bool(calls) == searches


def test_merging_is_wards_linkage():
    x = normal(0, 12, 2, dtype=torch.float64)
    labels = torch.from_numpy(AgglomerativeClustering(8).fit_predict(x.numpy()))
    wanted = torch.stack([x[labels == i].mean(0) for i in range(8)])
    merged = _merged(x, torch.ones(12, dtype=torch.float64), 8)
    assert_close(merged[merged[:, 0].argsort()], wanted[wanted[:, 0].argsort()])


def test_splits_are_drawn_by_squared_distance_from_any_block(monkeypatch):
    monkeypatch.setattr(_distances, "_PAIRS", 256)
    x, centers = torch.zeros(600, 1), column(0, 100, dtype=torch.float64)
    x[[5, 300, 599]] = column(1, 103, 2)
    rows, labels = vmap(lambda key: _draw_op(x, centers, key, centers[:1, 0]))(fu.random.split(KEY, 300))
    assert (rows[:, 0] == 300).all()
    assert_equal(labels, (rows == 300).long())
    assert_close(rows[:, 1].bincount()[[5, 300, 599]] / 300, torch.tensor([1, 9, 4]) / 14, rtol=0, atol=0.07)


def test_fit_gives_ordinary_tensors_and_refuses_squares_that_overflow():
    x = normal(0, 20, 2, dtype=torch.float64)
    assert not kmeans.fit(KEY, x, 2).centers.is_inference()
    with pytest.raises(ValueError, match="overflow"):
        kmeans.fit(KEY, 1e200 * x, 2)


def test_restarts_that_cannot_fit_in_memory_are_refused():
    with pytest.raises(MemoryError, match="lower `restarts`"):
        kmeans.fit(KEY, normal(0, 100, 20), 100, restarts=10**12)


def test_close_calls_that_stay_put_leave_the_sums_of_wide_rows_as_they_are():
    x = 1e25 * normal(0, 17_000, 130)  # the products overflow, so every row is a close call
    tally, centers = _tally.DenseTally(x, 1, 5), x[None, :5].double()
    assert tally.coarse
    first = tally(centers)
    assert torch.equal(tally(centers).residuals, first.residuals)
