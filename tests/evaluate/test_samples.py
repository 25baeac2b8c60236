import pytest
import torch
from sklearn.linear_model import LogisticRegression

import fnunsup as fu
from fnunsup.evaluate import judge_samples, utility
from tests.helpers import blobs, normal, run_script

KEY = fu.random.key(0)
REAL, SAMPLES = normal(0, 300, 1, 2, 3), normal(1, 200, 1, 2, 3)


def top_line(images):
    return images[:, 0, 0]


def test_scores_are_the_metrics_of_the_features():
    x, y = top_line(REAL), top_line(SAMPLES)
    assert judge_samples(KEY, REAL.numpy(), SAMPLES, features=top_line, neighbors=3)._asdict() == {
        **{name: getattr(fu.metrics, name)(x, y) for name in ["frechet_distance", "kernel_distance", "mmd"]},
        "sliced_wasserstein": fu.metrics.sliced_wasserstein(KEY, x, y),
        **fu.metrics.precision_recall(x, y, 3)._asdict(),
        "features": "top_line (3 wide)",
        "real_rows": 300,
        "sample_rows": 200,
        "neighbors": 3,
    }


def test_a_dropped_mode_costs_recall_and_an_invented_one_precision():
    one, two = (normal(0, 400, 2) + 20 * (torch.arange(400) % modes)[:, None] for modes in (1, 2))
    dropped, invented = judge_samples(KEY, two, one + 0.01), judge_samples(KEY, one + 0.01, two)
    assert (dropped.precision, dropped.recall, dropped.coverage) == pytest.approx((1, 0.5, 0.5), abs=0.03)
    assert (invented.precision, invented.recall) == pytest.approx((0.5, 1), abs=0.03)
    assert dropped.features == "raw values (2 wide)"


def test_features_must_be_named_and_sets_must_be_alike():
    assert judge_samples(KEY, REAL, SAMPLES, features=lambda x: x.sum(2), name="sums").features == "sums (3 wide)"
    with pytest.raises(ValueError, match="say which `features`"):
        judge_samples(KEY, REAL, SAMPLES, features=lambda x: x)
    with pytest.raises(ValueError, match="one shape"):
        judge_samples(KEY, REAL, SAMPLES.transpose(2, 3))
    with pytest.raises(ValueError, match="255"):
        judge_samples(KEY, (255 * REAL.sigmoid()).byte(), SAMPLES.sigmoid())
    with pytest.raises(ValueError, match=r"`features\(real\)` has NaN"):
        judge_samples(KEY, REAL, SAMPLES, features=torch.log)


def test_utility_is_logistic_regression_on_the_samples():
    x, y = blobs(600, spread=1.0)
    found = utility(KEY, (x[:300], y[:300]), (x[300:] + 0.5, y[300:]))
    strength = found.penalty * 300 * x[300:].var(0, correction=0).mean().item()
    peer = LogisticRegression(C=1 / strength, tol=1e-10).fit(x[300:].double() + 0.5, y[300:])
    assert found.predictions.tolist() == peer.predict(x[:300].double()).tolist()
    assert found.accuracy == pytest.approx(peer.score(x[:300].double(), y[:300]))


def test_real_rows_have_no_say_in_the_fit():
    x, y = blobs(200, spread=1.0)
    first, second = (utility(KEY, real, (x[100:], y[100:])) for real in [(x[:100], y[:100]), (9 * x[:50], y[1:51])])
    assert first.penalty == second.penalty
    assert torch.equal(first.params.weight, second.params.weight)


def test_utility_reads_a_column_in_small_units():
    y = torch.arange(400) % 2
    x = normal(0, 400, 2) * torch.tensor([1e4, 1e-3]) + y[:, None] * torch.tensor([0, 5e-3])
    assert utility(KEY, (x[:200], y[:200]), (x[200:], y[200:])).accuracy > 0.97


def test_a_class_that_is_never_sampled_counts_as_wrong():
    x, y = blobs(90, spread=30.0)
    assert utility(KEY, (x, y), (x[y < 2], y[y < 2])).accuracy == pytest.approx(2 / 3)


def test_a_pixel_that_barely_varies_in_the_samples_is_not_magnified():
    y = torch.arange(200) % 2
    real, samples = normal(0, 2, 200, 2) + 6 * y[:, None] * torch.tensor([1.0, 0])
    samples[:, 1] = 1e-4 * samples[:, 0]
    assert utility(KEY, (real, y), (samples, y)).accuracy > 0.98
    assert utility(KEY, (real, y), (samples, y), standardize=True).accuracy < 0.6


@pytest.mark.slow
def test_the_comparison_script(fashion_folder, tmp_path):
    metrics = run_script("generative.py", tmp_path, "--quick", "--data", fashion_folder)
    assert all(0 <= metrics[f"{name}_utility"] <= 1 for name in ["vae", "gan", "diffusion"])
    assert min(metrics["real_utility"], metrics["gaussian_utility"]) > 0.6
    assert metrics["real_frechet_distance"] < metrics["gan_frechet_distance"]
    assert {path.name for path in tmp_path.glob("*.png")} == {"samples.png", "nearest.png"}
