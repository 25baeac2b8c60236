import math

import pytest
import torch
from sklearn.decomposition import KernelPCA
from torch.func import vmap

import fnunsup as fu
from fnunsup.models import kernel_pca, pca
from tests.helpers import assert_close, normal

KEY = fu.random.key(0)
X, NEW = normal(0, 60, 3) * torch.tensor([2, 1, 0.5]), normal(1, 9, 3) + 1
FITS = {"exact": kernel_pca.fit, "nystrom": lambda *args, **options: kernel_pca.fit_nystrom(KEY, *args, **options)}
every_fit = pytest.mark.parametrize("fit", FITS.values(), ids=FITS)


@every_fit
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"gamma": 0.3}, {"kernel": "rbf", "gamma": 0.3}),
        ({"kernel": "polynomial", "gamma": 0.5, "constant": 2}, {"kernel": "poly", "gamma": 0.5, "coef0": 2}),
        (
            {"kernel": lambda a, b: (-torch.cdist(a, b, p=1) / 3).exp()},
            {"kernel": lambda a, b: math.exp(-abs(a - b).sum() / 3)},
        ),
    ],
)
def test_new_points_agree_with_scikit_learn(fit, ours, theirs):
    params, peer = fit(X, 4, **ours), KernelPCA(4, **theirs).fit(X.double().numpy())
    wanted = torch.tensor(peer.transform(NEW.double().numpy())).float()
    assert_close(kernel_pca.transform(params, NEW), wanted)
    assert_close(kernel_pca.transform(params, NEW[:1]), wanted[:1])
    assert_close(params.variances, torch.tensor(peer.eigenvalues_) / 59)


@every_fit
def test_the_linear_kernel_is_pca_at_any_offset(fit):
    x = X + 30000
    got = kernel_pca.transform(fit(x, 3, kernel="linear"), NEW + 30000)
    assert_close(got.abs(), pca.transform(pca.fit(x, 3), NEW + 30000).abs())


@every_fit
@pytest.mark.parametrize("kernel", ["linear", lambda a, b: a @ b.T, lambda a, b: (a @ b.T).float()])
def test_a_zero_eigenvalue_gives_a_zero_column(fit, kernel):
    x = torch.tensor([[0.0, 0], [1, 1], [2, 2]])
    z = kernel_pca.transform(fit(x, 2, kernel=kernel), x)
    assert_close(z[:, 0], torch.tensor([2**0.5, 0, -(2**0.5)]))
    assert not z[:, 1].any()


@every_fit
def test_the_default_ignores_offsets_units_and_constant_columns(fit):
    x = (X + 4096) - 4096
    wanted = kernel_pca.transform(fit(x, 3), x)
    for changed in x + 4096, x * 2.0**-80, torch.cat([x, torch.full((60, 1), 0.1)], 1):
        assert_close(kernel_pca.transform(fit(changed, 3), changed), wanted)


@every_fit
@pytest.mark.parametrize("rows", [5, 520])
def test_equal_rows_give_zeros(fit, rows):
    x = torch.full((rows, 2), 0.1)
    assert not kernel_pca.transform(fit(x, 2), x).any()


def test_many_rows_by_lanczos_and_by_few_landmarks():
    x = normal(2, 700, 2).double() * torch.tensor([2, 1])
    wanted = torch.tensor(KernelPCA(3, kernel="rbf", gamma=0.2, eigen_solver="dense").fit_transform(x.numpy()))
    assert_close(kernel_pca.transform(kernel_pca.fit(x, 3, gamma=0.2), x), wanted)
    z = kernel_pca.transform(params := kernel_pca.fit_nystrom(KEY, x, 3, gamma=0.2, landmarks=100), x)
    assert_close(z, wanted, atol=0.01)
    assert_close(z.T @ z / 699, params.variances.diag())


def test_lanczos_finds_both_of_a_repeated_eigenvalue():
    angles = torch.arange(600).double() * (2 * torch.pi / 600)
    x = torch.stack([angles.cos(), angles.sin()], 1)
    wanted = KernelPCA(4, kernel="rbf", gamma=2, eigen_solver="dense").fit(x.numpy()).eigenvalues_ / 599
    assert_close(kernel_pca.fit(x, 4, gamma=2).variances, torch.tensor(wanted))


@every_fit
def test_widths_batch(fit):
    gammas = torch.tensor([0.25, 1.0])
    params = vmap(lambda gamma: fit(X, 2, gamma=gamma))(gammas)
    wanted = torch.stack([kernel_pca.transform(fit(X, 2, gamma=float(gamma)), NEW) for gamma in gammas])
    assert_close(vmap(lambda own: kernel_pca.transform(own, NEW))(params), wanted)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (torch.zeros(10_001, 1), {"kernel": lambda a, b: pytest.fail("not refused at once")}, "fit_nystrom"),
        (X[:2], {}, "lower `k`"),
        (X, {"kernel": "poly"}, "`kernel` must be one of"),
        (X, {"degree": 2}, "polynomial"),
        (X, {"gamma": -1}, "`gamma`"),
        (X, {"kernel": lambda a, b: (a * b).sum(1)}, "shape"),
        (X, {"kernel": lambda a, b: (a @ b.T).log()}, "NaN"),
        (X, {"kernel": lambda a, b: a @ b.exp().T}, "symmetric"),
    ],
)
def test_bad_input(x, options, message):
    with pytest.raises(ValueError, match=message):
        kernel_pca.fit(x, 3, **options)


def test_nystrom_gives_the_same_whether_or_not_it_keeps_the_features(monkeypatch):
    x = normal(2, 900, 3).double() * torch.tensor([2, 1, 0.5])
    kept = kernel_pca.fit_nystrom(KEY, x, 3, landmarks=40)
    monkeypatch.setattr(kernel_pca, "_KEPT", 0)
    streamed = kernel_pca.fit_nystrom(KEY, x, 3, landmarks=40)
    assert_close(kernel_pca.transform(kept, x), kernel_pca.transform(streamed, x), atol=1e-6)
