import pytest
import torch

import fnunsup as fu
from fnunsup import nn, objectives
from fnunsup.models import autoencoder, dec
from fnunsup.testing import check_objective
from tests.helpers import assert_close, assert_equal, blobs, normal, run_script

KEY = fu.random.key(0)
LINEAR = autoencoder.Model(nn.linear(2, 2, bias=False), nn.linear(2, 2))
UNCHANGED = autoencoder.init(LINEAR, KEY)._replace(encoder={"weight": torch.eye(2)})
UNEVEN = normal(0, 400, 2) + 4 * (torch.arange(400) < 40)[:, None]


def papers_q(centers, z, alpha=1.0):
    kernel = torch.stack([(1 + (z - c).square().sum(1) / alpha) ** (-(alpha + 1) / 2) for c in centers], 1)
    return kernel / kernel.sum(1, keepdim=True)


def papers_p(q):
    weights = q**2 / q.sum(0)
    return weights / weights.sum(1, keepdim=True)


def test_the_objective_is_the_papers():
    centers, z = normal(0, 3, 2), normal(1, 7, 2)
    q = papers_q(centers, z, 2.0)
    log_q = objectives.student_assignments(centers, z, 2.0)
    assert_close(log_q.exp(), q)
    assert_close(objectives.sharpened_targets(log_q, q.mean(0)), papers_p(q))
    check_objective(
        objectives.cluster_kl,
        centers,
        z,
        papers_p(q),
        2.0,
        reference=lambda centers, z, p, alpha: (p * (p / papers_q(centers, z, alpha)).log()).sum(1),
    )
    assert_close(
        objectives.student_assignments(centers.round() + 30000, z.round() + 30000).exp(),
        papers_q(centers.round(), z.round()),
    )
    assert objectives.sharpened_targets(log_q, torch.tensor([0.0, 0.5, 0.5])).isfinite().all()


@pytest.mark.parametrize("interval", [1, 2])
def test_full_batch_steps_follow_the_papers_gradient_toward_targets_that_are_held_still(interval):
    params = dec.init(LINEAR, KEY, UNCHANGED, UNEVEN, 2, restarts=1)
    algorithm = dec.algorithm(LINEAR, fu.optim.sgd(1.0), interval=interval)
    run = fu.fit(KEY, algorithm, UNEVEN, params=params, steps=5, progress=False)
    centers, weight = params.centers, torch.eye(2)
    for step in range(5):
        z = UNEVEN @ weight
        q, gaps = papers_q(centers, z), z[:, None] - centers
        if step % interval == 0:
            p = papers_p(q)
        pulls = 2 * ((p - q) / (1 + gaps.square().sum(2)))[..., None] * gaps / len(z)
        centers, weight = centers + pulls.sum(0), weight - UNEVEN.T @ pulls.sum(1)
    assert_close((run.params.centers, run.params.encoder["weight"]), (centers, weight))
    assert_equal(run.params.decoder, params.decoder)


@pytest.mark.parametrize("started", [False, True], ids=["from init", "from the algorithm"])
def test_the_loss_is_the_papers_and_its_targets_take_no_gradient(started):
    params = dec.init(LINEAR, KEY, UNCHANGED, UNEVEN, 2, restarts=1)
    params = dec.algorithm(LINEAR, fu.optim.adam()).init(KEY, UNEVEN, params).params if started else params
    q, gaps = papers_q(params.centers, UNEVEN), UNEVEN[:, None] - params.centers
    p = papers_p(q)
    kl = (p * (p / q).log()).sum(1)
    error = (UNEVEN @ params.decoder["weight"] + params.decoder["bias"] - UNEVEN).square().mean(1)
    losses, info, new = dec.loss(LINEAR, params, KEY, UNEVEN, reconstruction=0.5)
    assert_close((losses, info), (kl + 0.5 * error, {"kl": kl, "confidence": q.amax(1), "error": error}))
    assert fu.tree.signature(new) == fu.tree.signature(params)
    gradient = torch.func.grad(lambda c: dec.loss(LINEAR, params._replace(centers=c), KEY, UNEVEN)[0].mean())
    assert_close(gradient(params.centers), -2 * (((p - q) / (1 + gaps.square().sum(2)))[..., None] * gaps).mean(0))


def test_tiny_batches_get_the_targets_of_the_whole_data():
    params = dec.init(LINEAR, KEY, UNCHANGED, UNEVEN[20:60], 2, restarts=1)  # where the clusters are even
    q = papers_q(params.centers, UNEVEN)
    whole = (papers_p(q) * (papers_p(q) / q).log()).sum(1).mean().item()
    algorithm = dec.algorithm(LINEAR, fu.optim.sgd(0.0))
    run = fu.fit(KEY, algorithm, UNEVEN, params=params, held_out=UNEVEN, steps=100, batch_size=4, progress=False)
    assert_close(run.params.buffers["frequencies"].float(), q.mean(0), atol=0.01)
    assert run.final("kl") == pytest.approx(whole, rel=0.03)
    assert run.final("val/kl") == pytest.approx(whole, rel=0.03)
    from_batches = torch.cat([papers_p(batch) for batch in q[fu.random.permutation(KEY, 400)].split(4)])
    assert (from_batches - papers_p(q)).abs().max() > 0.3  # what the frequencies of each batch would give


def test_it_sharpens_true_clusters_and_can_keep_the_decoder():
    x, labels = blobs(90, 5)
    model, adam = autoencoder.mlp(5, [], 2), fu.optim.adam(0.03)
    pretrained = fu.fit(KEY, autoencoder.algorithm(model, adam), x, steps=60, progress=False).params
    start = dec.init(model, KEY, pretrained, x, 3, restarts=2)
    algorithm = dec.algorithm(model, adam, interval=10, reconstruction=1.0)
    params = fu.fit(KEY, algorithm, x, params=start, steps=60, batch_size=30, progress=False).params
    assert fu.metrics.adjusted_rand(dec.assign(model, params, x.numpy()), labels) == 1
    before, after = (dec.probabilities(model, p, x).amax(1).mean() for p in (start, params))
    assert after > before
    assert autoencoder.error(model, params, x).mean() < 1.1 * autoencoder.error(model, start, x).mean()


def test_it_refuses_to_start_from_nothing():
    for params in None, UNCHANGED:
        with pytest.raises(TypeError, match=r"params=dec\.init"):
            fu.fit(KEY, dec.algorithm(LINEAR, fu.optim.adam()), UNEVEN, params=params, steps=1)


@pytest.mark.slow
def test_the_script(tmp_path, fashion_folder):
    metrics = run_script("deep_clustering.py", tmp_path, "--quick")
    assert 0.2 < metrics["nmi"] < 1
    assert 0.2 < metrics["accuracy"] < 1
    assert (tmp_path / "clusters.png").exists()
