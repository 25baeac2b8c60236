"""SimCLR, MoCo, BYOL, VICReg and Barlow Twins."""

import pytest
import torch
from torch import tensor

import fnunsup as fu
from fnunsup import objectives
from fnunsup.data import augment
from fnunsup.models import barlow_twins, byol, moco, simclr, vicreg
from tests.helpers import assert_close, assert_equal, normal

KEY, X = fu.random.key(0), normal(0, 12, 6)
SGD, NOISE = fu.optim.sgd(0.1), augment.jitter(0.3)
FIXED = (lambda key, x: x + 1, lambda key, x: x.sin())
METHODS = [simclr, moco, byol, vicreg, barlow_twins]
each = pytest.mark.parametrize("method", METHODS, ids=lambda method: method.__name__.split(".")[-1])


def small(method, encoder=None, features=5, **options):
    options = {"hidden": 16, "width": 4, **({"queue": 20} if method is moco else {}), **options}
    return method.with_head(encoder or fu.nn.linear(6, 5), features, **options)


def train(algorithm, data, steps, **options):
    return fu.fit(KEY, algorithm, data, steps=steps, progress=False, **options)


def codes(model, params, x):
    return model.head.apply(params.head, model.encoder.apply(params.encoder, x))


@pytest.mark.slow
@each
def test_it_learns_to_ignore_what_the_augmentation_changes(method):
    def redraw(key, x):
        return torch.cat([x[:, :4], fu.random.normal(key, (len(x), 8))], 1)

    queue, decay = {"queue": 128} if method is moco else {}, {"decay": 0.9} if method in (moco, byol) else {}
    model, x = small(method, fu.nn.linear(12, 4), 4, hidden=32, width=8, **queue), normal(1, 256, 12)
    algorithm = method.algorithm(model, fu.optim.adam(0.02), redraw, **decay)
    run = train(algorithm, x, 150, batch_size=64, held_out=x)
    squares = run.params.encoder["weight"].square()
    assert squares[:4].sum() / squares.sum() > 0.8  # a third at the start
    assert run.final("val/spread") > 0.4 and run.final("val/similarity") > 0.95


def test_each_loss_is_its_objective_on_the_two_views():
    groups = torch.arange(12) // 3
    wanted = [
        (simclr, (X, groups), {"temperature": 0.3}, lambda a, b: objectives.nt_xent(a, b, 0.3, groups=groups)),
        (vicreg, X, {"variance": 3, "covariance": 7}, lambda a, b: objectives.vicreg(a, b, variance=3, covariance=7)),
        (barlow_twins, X, {"redundancy": 0.3}, lambda a, b: objectives.barlow_twins(a, b, redundancy=0.3)),
    ]
    for method, data, options, objective in wanted:
        model = small(method)
        params = method.init(model, KEY)
        z1, z2 = codes(model, params, X + 1), codes(model, params, X.sin())
        info = method.algorithm(model, SGD, FIXED, **options).evaluate(params, KEY, data)
        assert_close(info["loss"], objective(z1, z2).expand(12))
        assert_close(info["similarity"], torch.cosine_similarity(z1, z2))
        assert_close(info["spread"].mean(), 1 - torch.nn.functional.normalize(z1).mean(0).square().sum())


def test_byol_predicts_the_target_of_the_other_view():
    model = small(byol)
    params = train(byol.algorithm(model, SGD, NOISE), X, 3).params

    def one_way(a, b):
        prediction = model.predictor.apply(params.predictor, codes(model, params, a))
        return 1 - torch.cosine_similarity(prediction, codes(model, params.buffers["target"], b))

    got = byol.loss(model, params, KEY, X, FIXED, training=False)[0]
    assert_close(got, one_way(X + 1, X.sin()) + one_way(X.sin(), X + 1))


@pytest.mark.parametrize("method", [moco, byol])
def test_the_target_follows_each_step_by_the_scheduled_decay(method):
    algorithm = method.algorithm(small(method), SGD, NOISE, decay=fu.optim.linear(0.5, 1, 2))
    state = algorithm.init(KEY, X)
    target = state.params[:2]
    for step, decay in enumerate([0.5, 0.75, 1]):
        state = algorithm.step(fu.random.key(step), state, X)[0]
        target = fu.tree.map(lambda old, new, d=decay: d * old + (1 - d) * new, target, state.params[:2])
        got, wanted = (fu.tree.paths(tuple(own)) for own in (state.params.buffers["target"], target))
        followed = [path for path in wanted if method is byol or "buffers" not in path]
        assert_close([got[path] for path in followed], [wanted[path] for path in followed])
    assert not torch.allclose(target[0]["weight"], state.params.encoder["weight"])


@pytest.mark.parametrize("method", [moco, byol])
def test_the_target_of_a_bfloat16_network_does_not_stall(method):
    net = fu.nn.linear(6, 6, dtype=torch.bfloat16)
    model = moco.Model(net, net, 6, 8) if method is moco else byol.Model(net, net, net)
    params = method.init(model, KEY)
    start = params.buffers["target"].encoder["weight"]
    params = params._replace(encoder=fu.tree.map(lambda x: 2 * x, params.encoder))
    run = train(method.algorithm(model, fu.optim.sgd(0), NOISE, decay=0.999), X, 10, params=params)
    assert_close(run.params.buffers["target"].encoder["weight"], (2 - 0.999**10) * start)


@pytest.mark.parametrize("method", [moco, byol])
def test_gradients_through_training_reach_the_decay(method):
    net = fu.nn.linear(6, 6, dtype=torch.float64)
    model = moco.Model(net, net, 6, 8) if method is moco else byol.Model(net, net, net)

    def last_loss(decay):
        return fu.unroll(KEY, method.algorithm(model, SGD, NOISE, decay=decay), X, steps=3)[1]["loss"][-1]

    decay = tensor(0.5).double()
    slope = (last_loss(decay + 1e-5) - last_loss(decay - 1e-5)) / 2e-5
    assert slope.abs() > 1e-3
    assert_close(torch.func.grad(last_loss)(decay), slope)


def test_the_queue_keeps_the_newest_even_of_a_batch_that_is_larger():
    assert moco.push(torch.full((4,), -1), torch.arange(6)).tolist() == [2, 3, 4, 5]
    assert moco.push(torch.arange(4), tensor([7, 8, 9])).tolist() == [3, 7, 8, 9]
    model = small(moco, queue=4)
    start = moco.init(model, KEY)
    buffers = train(moco.algorithm(model, SGD, FIXED), (X[:6], torch.arange(6)), 1, params=start).params.buffers
    assert buffers["groups"].tolist() == [2, 3, 4, 5]
    assert_close(buffers["queue"], codes(model, start, X[2:6].sin()))


def test_a_key_bears_no_mark_of_its_batch():
    model = small(moco, fu.nn.batch_norm(6), 6, queue=12)
    algorithm = moco.algorithm(model, SGD, FIXED)
    state = train(algorithm, X, 2).state
    first, second = (
        algorithm.step(KEY, state, x)[0].params.buffers["queue"] for x in (X, torch.cat([X[:1], 5 * X[1:]]))
    )
    assert_equal(first[0], second[0])


def test_the_target_takes_its_statistics_from_the_views_that_it_sees():
    model = small(moco, fu.nn.batch_norm(6), 6)
    target = train(moco.algorithm(model, SGD, FIXED, decay=1), X, 3).params.buffers["target"]
    assert_close(target.encoder["buffers"]["mean"], (1 - 0.9**3) * X.sin().mean(0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.uint8, torch.int64, torch.bool])
def test_a_rows_own_old_keys_are_no_negatives(dtype):
    """All rows are ±1 or bits, so they differ only in signs and in order."""
    bits = torch.arange(1, 13)[:, None] >> torch.arange(6) & 1
    x = (2 * bits - 1 if dtype.is_floating_point else bits).to(dtype)
    algorithm = moco.algorithm(small(moco), SGD, NOISE)
    plain, numbered = (fu.unroll(KEY, algorithm, data, steps=5, batch_size=6)[1] for data in (x, (x, torch.arange(12))))
    assert_equal(plain, numbered)


def test_splits_normalise_queries_and_keys_with_different_rows():
    model, x = moco.Model(fu.nn.batch_norm(6), fu.nn.relu, 6, 11), X[:11]
    _, info, new = moco.loss(model, moco.init(model, KEY), KEY, x, augment.compose(), splits=3)

    def normalised(parts):
        result = torch.empty_like(x)
        for rows in parts:
            result[rows] = torch.nn.functional.batch_norm(x[rows], None, None, training=True).relu()
        return result

    keys = normalised([[0, 3, 6, 9], [1, 4, 7, 10], [2, 5, 8]])
    assert_close(new.buffers["queue"], keys)
    assert_close(info["similarity"], torch.cosine_similarity(normalised(torch.arange(11).split(4)), keys))


def test_splits_leave_held_out_data_alone_however_few_its_rows():
    model = small(moco)
    params = moco.init(model, KEY)
    assert_equal(*(moco.algorithm(model, SGD, NOISE, splits=n).evaluate(params, KEY, X[:3]) for n in (1, 4)))


def test_moco_sets_a_query_against_its_key_and_the_queue_of_other_groups():
    model, groups = small(moco, queue=12), torch.arange(12) % 3
    params = train(moco.algorithm(model, SGD, NOISE), (X, groups), 2).params
    unit = torch.nn.functional.normalize
    queries, keys = unit(codes(model, params, X + 1)), unit(codes(model, params.buffers["target"], X.sin()))
    rivals = queries @ unit(params.buffers["queue"]).T
    for data, kept in (X, rivals), ((X, groups), rivals.masked_fill(groups[:, None] == groups, -torch.inf)):
        logits = torch.cat([(queries * keys).sum(1, keepdim=True), kept], 1) / 0.3
        got = moco.algorithm(model, SGD, FIXED, temperature=0.3).evaluate(params, KEY, data)["loss"]
        assert_close(got, -logits.log_softmax(1)[:, 0])


@each
def test_every_batch_norm_carries_its_statistics(method):
    model = small(method, fu.nn.batch_norm(6), 6)
    params = train(method.algorithm(model, fu.optim.sgd(0), FIXED), X, 1).params
    seen = X + 1 if method is moco else torch.cat([X + 1, X.sin()])
    assert_close(params.encoder["buffers"]["mean"], 0.1 * seen.mean(0))
    assert all((x != 1).all() for path, x in fu.tree.paths(params).items() if path.endswith("variance"))
    assert_close(method.encode(model, params, X[:1]), method.encode(model, params, X)[:1])


def test_dropout_masks_differ_between_runs_views_and_rows():
    model = simclr.Model(fu.nn.dropout(0.5), fu.nn.linear(64, 64, bias=False))
    params = simclr.Params({}, {"weight": torch.eye(64)})
    similarity = torch.func.vmap(
        lambda key: simclr.loss(model, params, key, torch.ones(8, 64), augment.compose())[1]["similarity"]
    )(fu.random.split(KEY, 4))
    assert similarity.mean().item() == pytest.approx(0.5, abs=0.05)
    assert len(similarity.unique(dim=0)) == 4 and len(similarity.unique(dim=1).T) == 8


@each
def test_only_losses_by_row_have_per_example_gradients(method):
    model = small(method)
    params = method.init(model, KEY)

    def loss(params, key, x):
        return method.loss(model, params, key, x, NOISE)

    if method in (vicreg, barlow_twins):
        with pytest.raises(ValueError, match="batch as a whole"):
            fu.per_example.gradients(loss, params, KEY, X)
    else:
        got = fu.tree.paths(fu.per_example.gradients(loss, params, KEY, X))["encoder/weight"]
        assert_close(got, torch.func.jacrev(lambda e: loss(params._replace(encoder=e), KEY, X)[0])(params[0])["weight"])


def test_uint8_images_are_scaled_in_training_and_in_encode():
    images = fu.random.randint(KEY, (600, 1, 8, 8), 0, 256).byte()
    encoder, view = fu.nn.cnn([1, 5], norm="batch"), augment.compose(augment.crop_resize(), augment.color_jitter())

    def features(x, **options):
        model = small(simclr, encoder, **options)
        return simclr.encode(model, train(simclr.algorithm(model, SGD, view), x, 2, batch_size=8).params, x)

    got = features(images.numpy(), divide_by=255)
    assert got.shape == (600, 5)
    assert_equal(got, features(images / 255))


@each
def test_signals_sweep_and_params_are_saved(method, tmp_path):
    x, model = normal(0, 8, 2, 12), small(method, fu.nn.temporal_cnn([2, 5], pool=fu.nn.global_avg_pool))

    def make(strength):
        return method.algorithm(model, SGD, augment.crop_resize(strength))

    runs = fu.sweep(make, x, grid={"strength": [0.1, 0.5]}, seeds=1, steps=2, progress=False)
    fu.save(tmp_path / "params.safetensors", runs[1].params)
    loaded = fu.load(tmp_path / "params.safetensors")
    assert_close(method.encode(model, loaded, x), method.encode(model, train(make(0.5), x, 2).params, x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: train(simclr.algorithm(small(simclr), SGD, NOISE), fu.data.Dataset(X, X[:, 0].long()), 1), "Dataset"),
        (lambda: train(simclr.algorithm(small(simclr), SGD, NOISE), (X, X), 1), "`groups` must hold one integer"),
        (lambda: train(byol.algorithm(small(byol), SGD, NOISE), (X, X[:, 0].long()), 1), "one array"),
        (lambda: train(simclr.algorithm(small(simclr), SGD, NOISE), X[:, None], 1), "end it with a pooling"),
        (lambda: train(moco.algorithm(small(moco)._replace(width=3), SGD, NOISE), X, 1), "`width` is 3"),
        (lambda: simclr.algorithm(small(simclr), SGD, augment.flip), "result of augment.flip"),
        (lambda: simclr.algorithm(small(simclr), SGD, [NOISE, NOISE]), "compose"),
        (lambda: train(moco.algorithm(fu.nn.linear(6, 5), SGD, NOISE), X, 1), "make one with `with_head"),
        (lambda: train(simclr.algorithm(small(simclr, features=7), SGD, NOISE), X, 1), "`features` is 7"),
        (lambda: simclr.with_head(torch.nn.Linear(6, 5), 5), "from_module"),
        (lambda: byol.algorithm(small(byol), SGD, NOISE, decay=1.1), "decay"),
        (lambda: train(moco.algorithm(small(moco), SGD, NOISE, splits=13), X, 1), "`splits` is 13"),
        (lambda: small(moco, queue=0), "`queue` must be at least 1"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
