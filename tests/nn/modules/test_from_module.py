import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import grad, vmap

import fnunsup as fu
from fnunsup import random, tree
from fnunsup.nn import from_module, to_module
from tests.helpers import assert_close, assert_equal, normal, run_script
from tests.laws.cases.networks import shrinking

pytestmark = pytest.mark.filterwarnings("error:`from_module` replaces")
KEY = random.key(0)
KEYS = random.split(KEY, 3)
ROWS, SEQUENCES = normal(0, 6, 4), normal(1, 5, 3, 4)


class Custom(nn.Module):
    def __init__(self, forward, **members):
        super().__init__()
        self.fn = forward
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.fn(self, *args, **kwargs)


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))


def test_training_follows_torch_step_for_step():
    module = mlp().double()
    before = copy.deepcopy(module.state_dict())
    run = fu.fit(KEY, shrinking(from_module(module, pretrained=True))(0.1), ROWS, steps=5, progress=False)
    ours = to_module(module, run.params)
    assert_equal(module.state_dict(), before)
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for _ in range(5):
        optimizer.zero_grad()
        (module(ROWS.double()) - 1).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(ours.state_dict(), module.state_dict())
    torch.testing.assert_close(from_module(module).apply(run.params, ROWS), module.eval()(ROWS.double()))


@pytest.mark.parametrize("source", [mlp, mlp()], ids=["function", "instance"])
def test_a_start_depends_on_its_key_alone(source):
    state = torch.get_rng_state()
    starts = vmap(from_module(source).init)(KEYS)
    assert torch.get_rng_state().equal(state)
    assert len(starts["0"]["weight"].unique(dim=0)) == 3
    torch.rand(1)
    assert_equal(from_module(source).init(KEYS[1]), tree.take(starts, 1))
    assert_equal(tree.take(vmap(vmap(from_module(source).init))(KEYS[None]), 0), starts)


def test_fresh_weights_have_each_layers_distribution():
    module = nn.ModuleList(
        [nn.Conv2d(16, 32, 3), nn.Embedding(80, 50, padding_idx=3), nn.MultiheadAttention(64, 2), nn.BatchNorm1d(2)]
    )
    module[3](normal(0, 5, 2))
    params = from_module(module).init(KEY)
    assert params["0"]["weight"].abs().max() == pytest.approx(1 / 12, rel=0.01)
    assert params["1"]["weight"].std() == pytest.approx(1, rel=0.05)
    assert not params["1"]["weight"][3].any()
    assert params["2"]["in_proj_weight"].abs().max() == pytest.approx((6 / 256) ** 0.5, rel=0.01)
    assert not params["2"]["out_proj"]["bias"].any()
    assert params["buffers"]["3"]["running_var"].tolist() == [1, 1]


def test_a_constructors_own_initialisation_is_kept_or_its_loss_reported():
    def build():
        layer = nn.Linear(20, 20)
        nn.init.orthogonal_(layer.weight)
        return layer

    weights = vmap(from_module(build).init)(KEYS)["weight"]
    assert_close(weights @ weights.mT, torch.eye(20).expand(3, -1, -1))
    with pytest.warns(UserWarning, match=r"\['weight'\], which look trained or specially initialised"):
        from_module(build()).init(KEY)


def test_a_parameter_that_no_layer_resets_is_kept_only_if_constant():
    assert from_module(Custom(None, gain=nn.Parameter(torch.full((2,), 3.0)))).init(KEY)["gain"].tolist() == [3, 3]
    with pytest.raises(ValueError, match="gives 'token' a fresh start"):
        from_module(Custom(None, token=nn.Parameter(torch.randn(2)))).init(KEY)


def test_tied_weights_stay_tied():
    module = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    module[1].weight = module[0].weight
    net, params = from_module(module), {"0": {"weight": torch.tensor([[3.0]])}}
    assert list(tree.paths(net.init(KEY))) == ["0/weight"]
    found = fu.per_example.gradients(
        lambda p, key, x: (net.apply(p, x)[:, 0], {}), params, KEY, torch.tensor([[1.0], [2]])
    )
    assert tree.leaves(found)[0].flatten().tolist() == [6, 12]
    back = to_module(module, params)
    assert back[1].weight is back[0].weight
    assert back[1].weight == 3


def test_a_layer_that_is_used_twice_sees_both_batches():
    norm = nn.BatchNorm1d(4)
    module = nn.Sequential(norm, nn.Tanh(), norm)
    net = from_module(module)
    _, params = net.update(net.init(KEY), ROWS, KEY)
    module(ROWS)
    assert_close(params["buffers"]["0"], dict(norm.named_buffers()))
    assert_close(net.apply(params, ROWS), module.eval()(ROWS))


def test_a_frozen_backbone_keeps_its_weights_and_statistics_under_a_fresh_head():
    backbone = mlp()
    backbone(ROWS)
    module = nn.Sequential(backbone.requires_grad_(False).eval(), nn.Linear(2, 1))
    runs = fu.sweep(shrinking(from_module(module)), ROWS, seeds=2, grid={"lr": [0.1]}, steps=2, progress=False)
    assert list(runs[0].params) == ["1", "buffers"]
    assert not runs[0].params["1"]["weight"].equal(runs[1].params["1"]["weight"])
    assert_equal(to_module(module, runs[1].params)[0].state_dict(), backbone.state_dict())


def test_frozen_weights_of_a_function_differ_by_seed_and_are_not_trained():
    net = from_module(lambda: nn.Sequential(nn.Linear(4, 2).requires_grad_(False), nn.Linear(2, 1)))
    start = net.init(KEY)
    assert not start["buffers"]["0"]["weight"].equal(net.init(KEYS[0])["buffers"]["0"]["weight"])
    run = fu.fit(KEY, shrinking(net)(0.1), ROWS, params=start, steps=2, progress=False)
    assert_equal(run.params["buffers"], start["buffers"])


def test_buffers_that_a_module_writes_are_carried_and_nothing_else_is_written():
    def forward(self, x):
        self.total += x.relu_().sum()
        self.calls = self.calls + 1
        return x + self.mask[0]

    buffers = {"total": torch.zeros(()), "calls": torch.zeros(()), "mask": torch.full((4, 4), -torch.inf).tril(-1)}
    net, x = from_module(Custom(forward, **{name: nn.Buffer(x) for name, x in buffers.items()})), ROWS.clone()
    start = net.init(KEY)
    _, params = net.update(net.update(start, x, KEY)[1], x, KEY)
    assert_close(params["buffers"], {"total": 2 * ROWS.relu().sum(), "calls": torch.tensor(2.0)})
    assert_equal([x, start], [ROWS, net.init(KEY)])


def attend(self, x):
    """Equal weights on the rows of an identity, scaled so that the output is the dropout mask."""
    zeros = x[..., :1] * 0
    return 20 * F.scaled_dot_product_attention(zeros, zeros, torch.eye(20), dropout_p=0.25 * self.training)


@pytest.mark.parametrize(
    ("module", "shared"),
    [
        (nn.Dropout(0.25, inplace=True), ()),
        (nn.Dropout1d(0.25), (2,)),
        (nn.Sequential(nn.Unflatten(2, (4, 5)), nn.Dropout2d(0.25)), (2, 3)),
        (Custom(lambda self, x: F.dropout(x, 0.25, self.training)), ()),
        (Custom(attend), ()),
        (Custom(lambda self, x: x * (torch.rand(x.shape) > 0.25) / 0.75 if self.training else x), ()),
        (Custom(lambda self, x: x * torch.empty_like(x).bernoulli_(0.75) / 0.75 if self.training else x), ()),
    ],
)
def test_dropout_is_keyed(module, shared):
    net, x, state = from_module(module), torch.ones(3, 200, 20, 20), torch.get_rng_state()
    masks = vmap(lambda x, key: net.apply({}, x, key))(x, KEYS)
    assert masks.unique().tolist() == pytest.approx([0, 4 / 3])
    assert masks.mean() == pytest.approx(1, abs=0.02)
    assert not masks[0].equal(masks[1])
    assert all(masks[0].std(axis).max() < 1e-6 for axis in shared)
    assert_close(net.apply({}, x[0], KEYS[2]), masks[2])
    assert_close(net.apply({}, x[0]).flatten(), x[0].flatten())
    assert torch.get_rng_state().equal(state)


def test_each_draw_has_its_own_noise():
    noise = from_module(Custom(lambda self, x: torch.randn_like(x) - torch.randn(*x.shape)))
    assert noise.apply({}, torch.zeros(100, 100), KEY).var() == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize("need_weights", [False, True])
def test_dropout_inside_multihead_attention_is_keyed(need_weights, monkeypatch):
    monkeypatch.delattr(torch.overrides, "redispatch_function", raising=False)  # as in torch 2.11
    net = from_module(nn.MultiheadAttention(4, 2, dropout=0.5), output=0)
    params, x = net.init(KEY), {"query": SEQUENCES, "key": SEQUENCES, "value": SEQUENCES, "need_weights": need_weights}
    outputs = vmap(lambda key: net.apply(params, x, key))(random.split(KEY, 2000))
    assert outputs.std(0).min() > 0.01
    assert_close(outputs.mean(0), net.apply(params, x), atol=0.05)


@pytest.mark.parametrize("key", [None, KEY], ids=["inference", "training"])
def test_transformer_encoder_agrees_with_torch_and_has_second_derivatives(key):
    module = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), 2).double()
    net, x = from_module(module), SEQUENCES.double()
    runs, padding = vmap(net.init)(KEYS), torch.arange(3) > torch.arange(5)[:, None]

    def output(params, x, padding=padding):
        return net.apply(params, {"src": x, "src_key_padding_mask": padding}, key)

    theirs = to_module(module, tree.take(runs, 1))
    found = vmap(output, (0, None, 0))(runs, x, padding.expand(3, -1, -1))[1]
    torch.testing.assert_close(found, theirs(x, src_key_padding_mask=padding))

    slopes = vmap(grad(lambda params: grad(lambda x: output(params, x).sin().sum())(x).square().sum()))(runs)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        y = theirs(x.requires_grad_(), src_key_padding_mask=padding)
        torch.autograd.grad(y.sin().sum(), x, create_graph=True)[0].square().sum().backward()
    assert_close(tree.leaves(tree.take(slopes, 1)), [x.grad for x in theirs.parameters()], rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "scale": 0.3},
        {"attn_mask": torch.ones(3, 3).tril(-1).bool()},
        {"attn_mask": torch.ones(3, 3).tril(-1).log()},
    ],
)
def test_attention_options_agree_with_torch(options):
    module = Custom(lambda self, *qkv: F.scaled_dot_product_attention(*qkv, enable_gqa=True, **options))
    x = normal(0, 2, 4, 3, 5), normal(1, 2, 2, 3, 5), normal(2, 2, 2, 3, 6)
    assert_close(from_module(module).apply({}, x), module(*x))
    assert grad(lambda x: from_module(module).apply({}, x).sum())(x)[0].isfinite().all()


@pytest.mark.parametrize("cell", [nn.GRUCell, nn.LSTMCell])
def test_recurrent_cells_batch_over_runs(cell):
    module = cell(4, 3)
    net = from_module(module, output=lambda result: result[0])
    runs = vmap(net.init)(KEYS)
    slopes = vmap(grad(lambda params: net.apply(params, ROWS).sum()))(runs)
    theirs = to_module(module, tree.take(runs, 2))
    theirs(ROWS)[0].sum().backward()
    assert_close(slopes["weight_ih"][2], theirs.weight_ih.grad)


def test_a_module_can_be_built_inside_a_sweep_and_differentiated_through():
    def make(lr, width=3):
        return shrinking(from_module(lambda: nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width)).double()))(lr)

    def final(lr):
        return fu.unroll(KEY, make(lr), ROWS, steps=3)[1]["loss"][-1]

    runs = fu.sweep(make, ROWS, seeds=2, grid={"lr": [0.1]}, static={"width": [2, 3]}, steps=3, progress=False)
    assert runs.select(width=3, seed=0)[0].history["loss"][-1] == pytest.approx(float(final(0.1)))
    slope = grad(final)(torch.tensor(0.1, dtype=torch.float64))
    assert slope == pytest.approx(float(final(0.1001) - final(0.0999)) / 0.0002, rel=1e-4)


@pytest.mark.parametrize("dim", [0, 1, None])
def test_weight_norm_batches_over_runs(dim):
    def build():
        return nn.utils.parametrizations.weight_norm(nn.Linear(4, 3), dim=dim)

    net = from_module(build)
    runs = tree.map(lambda x: x + 0.5, vmap(net.init)(KEYS))
    assert_close(vmap(net.apply, (0, None))(runs, ROWS)[1], to_module(build, tree.take(runs, 1))(ROWS))


def test_a_weight_behind_a_closure_is_refused_not_left_untrained():
    layer = nn.Linear(4, 2)
    net = from_module(Custom(lambda self, x: layer(x), layer=layer))
    with pytest.raises(ValueError, match=r"reaches 'layer\.weight' through a closure"):
        net.apply(net.init(KEY), ROWS)


def test_outputs_are_chosen_by_key_index_or_function():
    named, pair = Custom(lambda self, x: {"a": x, "b": 2 * x}), Custom(lambda self, x: (x, 2 * x))
    for module, output in (named, "b"), (pair, 1), (pair, lambda result: 2 * result[0]):
        assert from_module(module, output=output).apply({}, ROWS).equal(2 * ROWS)
    for output in None, "c":
        with pytest.raises(TypeError, match=r"one of \['a', 'b'\]"):
            from_module(named, output=output).apply({}, ROWS)


@pytest.mark.parametrize(
    "layer",
    [
        nn.EmbeddingBag(2, 2),
        nn.Embedding(2, 2, max_norm=1),
        nn.RReLU(),
        nn.FractionalMaxPool2d(2, 3),
        nn.AlphaDropout(),
        nn.SyncBatchNorm(2),
        nn.LazyLinear(2),
        nn.BatchNorm1d(2, momentum=None),
        nn.InstanceNorm1d(2, track_running_stats=True),
        nn.utils.spectral_norm(nn.Linear(2, 2)),
        nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2)),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_what_cannot_work_is_refused_by_name(layer):
    with pytest.raises(ValueError, match=r"cannot use layer 'encoder\.1"):
        from_module(Custom(None, encoder=nn.Sequential(nn.ReLU(), layer)))


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x[torch.randperm(len(x))],
        lambda self, x: x.clone().geometric_(0.5),
        lambda self, x: F.alpha_dropout(x, training=True),
    ],
)
def test_other_random_draws_are_refused_with_their_layer(forward):
    with pytest.raises(ValueError, match=r"(?s)global random numbers.*layer '1' \(Custom\)"):
        from_module(nn.Sequential(nn.ReLU(), Custom(forward))).apply({}, ROWS, KEY)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: from_module(fu.nn.relu), "must be an nn.Module"),
        (lambda: from_module(lambda: 3), "it gave 3"),
        (lambda: from_module(nn.ReLU(), output=0).apply({}, ROWS), "nothing to choose"),
        (lambda: from_module(Custom(lambda self, x: F.dropout(x))).apply({}, ROWS), "even in inference"),
        (lambda: from_module(mlp).apply({}, ROWS), "they lack"),
        (lambda: to_module(mlp, {"encoder": from_module(mlp).init(KEY)}), r"have the parts \['encoder'\]"),
        (lambda: to_module(mlp, vmap(from_module(mlp).init)(KEYS)), "not one run's"),
        (lambda: from_module(nn.BatchNorm1d(4, affine=False)).apply({}, ROWS[:1], KEY), "more than one value"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.slow
def test_dinov2_gives_its_own_outputs_and_trains_in_a_sweep():
    from transformers import AutoModel

    module, x = AutoModel.from_pretrained("facebook/dinov2-small"), normal(0, 2, 3, 28, 28)
    net = from_module(module, pretrained=True, output="pooler_output")
    start, expected = net.init(KEY), module(x).pooler_output
    assert_close(net.apply(start, x), expected, atol=1e-4)

    runs = fu.sweep(lambda: shrinking(net)(0.01), x, seeds=2, steps=1, chunk=2, progress=False)
    (expected - 1).square().mean().backward()
    trained = to_module(module, runs[1].params)
    for (name, old), new in zip(module.named_parameters(), trained.parameters(), strict=True):
        step = 0 * old if old.grad is None else 0.01 * old.grad
        assert (old - step - new).norm() <= 1e-3 * step.norm() + 1e-7 * old.norm(), name


@pytest.mark.slow
def test_pretrained_probe_script(tmp_path, fashion_folder):
    metrics = run_script("pretrained_probe.py", tmp_path, "--quick")
    assert metrics["probe_accuracy"] > 0.4
    assert metrics["pixel_accuracy"] > 0.4
