import pytest
import torch
from sklearn.random_projection import johnson_lindenstrauss_min_dim

import fnunsup as fu
from fnunsup.models import random_projection as rp
from tests.helpers import assert_close, normal

KEY = fu.random.key(0)
every_kind = pytest.mark.parametrize("kind", ["gaussian", "sparse", "orthogonal"])


@every_kind
@pytest.mark.parametrize("x", [normal(1, 40, 600) + 1e6, torch.eye(40, 600)], ids=["offset", "one-hot"])
def test_distances_stay_within_the_bound(kind, x):
    z = rp.transform(rp.fit(KEY, x, rp.components_needed(40, 0.4), kind=kind), x)
    assert ((torch.pdist(z.double()) / torch.pdist(x.double())).square() - 1).abs().max() < 0.4


@every_kind
def test_the_map_is_unbiased_over_keys(kind):
    maps = torch.func.vmap(lambda key: rp.fit(key, torch.ones(1, 5), 3, kind=kind).components)(
        fu.random.split(KEY, 4000)
    )
    assert maps.mean(0).abs().max() < 0.04
    assert_close((maps.mT @ maps).mean(0), torch.eye(5).double(), atol=0.06)


@every_kind
def test_the_inverse_projects_back(kind):
    x = normal(1, 10, 30)
    z = rp.transform(params := rp.fit(KEY, x, 4, kind=kind), x)
    assert_close(rp.transform(params, rp.inverse_transform(params, z)), z)


def test_the_bound_is_scikit_learns_rounded_up():
    assert rp.components_needed(5000, 0.1) == johnson_lindenstrauss_min_dim(5000, eps=0.1) + 1


def test_bad_input():
    with pytest.raises(ValueError, match="only 2 features"):
        rp.fit(KEY, torch.ones(3, 2), 3, kind="orthogonal")
    with pytest.raises(ValueError, match="`distortion`"):
        rp.components_needed(10, 1.5)
