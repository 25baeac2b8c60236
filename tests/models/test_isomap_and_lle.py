import pytest
import torch
from sklearn import datasets, manifold

import fnunsup as fu
from fnunsup.models import isomap, lle
from tests.helpers import assert_close, normal

roll = torch.tensor(datasets.make_swiss_roll(650, random_state=0)[0])
x, new = roll[:600], roll[600:]
both = pytest.mark.parametrize("method", [isomap, lle])


@pytest.mark.parametrize(
    ("method", "peer", "scale"),
    [
        (isomap, manifold.Isomap(n_neighbors=10, eigen_solver="dense"), 1),
        (lle, manifold.LocallyLinearEmbedding(n_neighbors=10, eigen_solver="dense"), 600**0.5),
    ],
)
def test_old_and_new_rows_land_where_scikit_learn_puts_them(method, peer, scale):
    params, wanted = method.fit(x), torch.tensor(peer.fit_transform(x.numpy()))
    factors = scale * (wanted * params.embedding).sum(0).sign()
    assert_close(params.embedding, wanted * factors, atol=1e-4)
    assert_close(method.transform(params, new), torch.tensor(peer.transform(new.numpy())) * factors, atol=1e-4)
    assert_close(method.transform(params, x), params.embedding)
    assert_close(torch.func.vmap(method.transform, (None, 0))(params, new[None])[0], method.transform(params, new))
    assert (params.embedding.amax(0) > -params.embedding.amin(0)).all()


@both
def test_offsets_units_and_constant_columns_change_nothing(method):
    shifted = (x[:300] + 30000).float()
    wanted = method.fit(shifted.double() - 30000).embedding.float()
    assert_close(method.fit(torch.cat([shifted, torch.ones(300, 400)], 1).numpy()).embedding, wanted, atol=1e-4)
    tiny = method.fit(shifted * 2.0**-60).embedding
    assert_close(tiny / tiny.std(), wanted / wanted.std(), atol=1e-4)


@both
def test_a_disconnected_graph_is_named(method):
    apart = torch.cat([normal(0, 30, 3), normal(1, 20, 3) + 100])
    with pytest.raises(method.DisconnectedGraphError, match="disconnected: 2 groups, of 30, 20 rows") as caught:
        method.fit(apart)
    assert fu.metrics.adjusted_rand(caught.value.labels, torch.arange(50) < 30) == 1


def test_a_row_between_two_groups_joins_them_for_isomap_only():
    line = torch.tensor([0.0, 1, 2, 10, 18, 19, 20])[:, None]
    assert_close(isomap.fit(line, 1, neighbors=2).embedding, 10 - line)
    with pytest.raises(lle.DisconnectedGraphError) as caught:
        lle.fit(line, 1, neighbors=2)
    assert caught.value.labels[3] == -1


def test_equal_rows_are_joined_at_distance_zero():
    line = torch.tensor([0.0, 0, 0, 1, 3])[:, None]
    params = isomap.fit(line, 2, neighbors=2)
    assert_close(params.geodesics.float(), (line - line.T).abs())
    assert not params.embedding[:, 1].any()
    assert lle.fit(line, 1, neighbors=2).embedding.isfinite().all()


@both
def test_limits_are_refused_at_once(method):
    with pytest.raises(ValueError, match="10,001 rows, above `max_rows`"):
        method.fit(torch.zeros(10_001, 2))
    with pytest.raises(ValueError, match="`neighbors` is 10"):
        method.fit(x[:10])
    with pytest.raises(ValueError, match="`k` is 20"):
        method.fit(x[:20], 20)
