import pytest
import torch
import torch.nn.functional as F

import fnunsup as fu
from fnunsup.models import sparse_autoencoder as sae
from tests.helpers import assert_close, normal, run_script

KEY = fu.random.key(0)
DIRECTIONS = F.normalize(normal(0, 24, 16))
# Each row is an offset and two of the directions.
X = 5 + ((1 + normal(1, 2000, 2, 1).abs()) * DIRECTIONS[fu.random.randint(KEY, (2000, 2), 0, 24)]).sum(1)


def test_a_sweep_over_k_recovers_planted_directions():
    def make(k):
        return sae.algorithm(sae.Model(16, 32, k), fu.optim.adam(0.02), dead_after=2000)

    runs = fu.sweep(make, X, grid={"k": [1, 2]}, seeds=3, steps=250, batch_size=128, progress=False)
    errors = {1: [], 2: []}
    for run in runs:
        model, params = sae.Model(16, 32, run.config["k"]), run.params
        assert_close(params.decoder.norm(dim=1), torch.ones(32))
        assert (sae.encode(model, params, X) != 0).sum(1).max() == model.k
        errors[model.k].append(sae.error(model, params, X).mean())
        assert_close(sae.error(model, params, X), (sae.reconstruct(model, params, X) - X).square().mean(1))
        assert model.k == 1 or (DIRECTIONS @ params.decoder.T).amax(1).median() > 0.95
    assert max(errors[2]) < min(errors[1]) / 2


def test_the_auxiliary_loss_revives_dead_latents():
    model = sae.Model(16, 20, 2)
    silenced = sae.init(model, KEY)._replace(bias=X.mean(0))
    silenced.encoder_bias[8:] = -6  # negative on every row

    def make(weight):
        return sae.algorithm(model, fu.optim.adam(0.02), aux_weight=weight, dead_after=256)

    options = {"steps": 100, "batch_size": 128, "progress": False, "params": silenced}
    runs = fu.sweep(make, X, grid={"weight": [0, 1 / 32]}, seeds=2, **options)
    dead = [run.history["dead"][-1].item() for run in runs]
    assert min(dead[:2]) > 0.5 > 0.3 > max(dead[2:])


def test_idle_rows_are_counted_and_start_again_when_a_latent_fires():
    model = sae.Model(16, 32, 1)
    params = sae.init(model, KEY)._replace(buffers={"idle": torch.arange(32)}, bias=X.mean(0))
    _, info, new = sae.loss(model, params, KEY, X[:5], dead_after=24)
    fired = sae.encode(model, params, X[:5]).any(0)
    assert new.buffers["idle"].tolist() == [0 if fired[j] else j + 5 for j in range(32)]
    assert info["dead"] == 0.25


def test_a_learning_rate_has_a_hypergradient():
    def final_loss(lr):
        algorithm = sae.algorithm(sae.Model(16, 32, 2), fu.optim.sgd(lr))
        params = fu.tree.map(lambda x: x.double() if x.is_floating_point() else x, sae.init(sae.Model(16, 32, 2), KEY))
        return fu.unroll(KEY, algorithm, X[:20].double() - 5, steps=3, params=params)[1]["loss"][-1]

    lr = torch.tensor(0.3, dtype=torch.float64)
    assert_close(torch.func.grad(final_loss)(lr), (final_loss(lr + 1e-6) - final_loss(lr - 1e-6)) / 2e-6, atol=0)


def test_another_device_trains_densely_to_the_same_params(second_device):
    def make(k, aux_k, dead_after):
        return sae.algorithm(sae.Model(16, 32, k), fu.optim.sgd(0.5), aux_k=aux_k, dead_after=dead_after)

    def trained(device):
        grid = {"k": [1, 3], "aux_k": [4], "dead_after": [8]}
        runs = fu.sweep(make, X[:8], grid=grid, seeds=1, steps=3, device=device, progress=False)
        return [fu.tree.map(torch.Tensor.cpu, (run.params, run.history)) for run in runs]

    assert_close(trained(second_device), trained("cpu"))


@pytest.mark.slow
def test_the_study_of_distilgpt2(tmp_path):
    metrics = run_script("sparse_features.py", tmp_path, "--quick")
    assert 0 < metrics["k=16/pca_variance_explained"] < metrics["k=32/pca_variance_explained"] < 1
    assert metrics["k=32/variance_explained"] > 0.05
    assert (tmp_path / "contexts.txt").read_text().count("latent") == 20


def test_sequences_are_refused_with_the_remedy():
    with pytest.raises(ValueError, match=r"`data` must be \[rows, 16\].*x.flatten\(0, 1\)"):
        fu.fit(KEY, sae.algorithm(sae.Model(16, 32, 2), fu.optim.adam()), X.view(-1, 4, 16), steps=1)
