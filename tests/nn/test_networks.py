"""Convolutions, norms and attention against `torch.nn`, alone and under the transforms."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap
from torch.fx.experimental.proxy_tensor import make_fx

import fnunsup as fu
from fnunsup import nn, random, tree
from tests.helpers import assert_close, normal

KEY = random.key(0)
F64 = {"dtype": torch.float64}
SIGNALS, IMAGES, SEQUENCES = (normal(1, 5, *shape, **F64) for shape in [(4, 9), (4, 6, 8), (3, 8)])
TOKENS = random.randint(KEY, (5, 3), 0, 7)


def shaken(net, key=KEY):
    """Params with no ones or zeros that could hide a mix-up."""
    leaves, rebuild = tree.flatten(net.init(key))
    keys = random.split(random.fold_in(key, 1), len(leaves))
    return rebuild([x + 0.3 * random.uniform(k, x.shape, dtype=x.dtype) for x, k in zip(leaves, keys, strict=True)])


def loaded(module, params):
    state = {{"scale": "weight"}.get(name, name): x for name, x in params.items() if name != "buffers"}
    assert not module.double().load_state_dict(state, strict=False).unexpected_keys
    return module


PEERS = [
    (nn.conv1d(4, 3, 5, dilation=2, **F64), torch.nn.Conv1d(4, 3, 5, padding=4, dilation=2), SIGNALS),
    (nn.conv2d(4, 3, 3, **F64), torch.nn.Conv2d(4, 3, 3, padding=1), IMAGES),
    (nn.conv2d(4, 3, 4, stride=2, bias=False, **F64), torch.nn.Conv2d(4, 3, 4, 2, 1, bias=False), IMAGES),
    (nn.conv2d(4, 3, 3, padding=0, **F64), torch.nn.Conv2d(4, 3, 3), IMAGES),
    (nn.conv_transpose2d(4, 3, 4, stride=2, **F64), torch.nn.ConvTranspose2d(4, 3, 4, 2, 1), IMAGES),
    (
        nn.conv_transpose1d(4, 3, 3, stride=2, output_padding=1, **F64),
        torch.nn.ConvTranspose1d(4, 3, 3, 2, 1, 1),
        SIGNALS,
    ),
    (nn.max_pool(2), torch.nn.MaxPool2d(2), IMAGES),
    (nn.max_pool(2), torch.nn.MaxPool1d(2), SIGNALS),
    (nn.avg_pool(4), torch.nn.AvgPool2d(4), IMAGES),
    (nn.avg_pool(3), torch.nn.AvgPool1d(3), SIGNALS),
    (nn.global_avg_pool, torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()), IMAGES),
    (nn.flatten, torch.nn.Flatten(), IMAGES),
    (nn.unflatten(3, 2, 6), torch.nn.Unflatten(1, (3, 2, 6)), SIGNALS.flatten(1)),
    (nn.group_norm(2, 4, **F64), torch.nn.GroupNorm(2, 4), IMAGES),
    (nn.embedding(7, 4, **F64), torch.nn.Embedding(7, 4), TOKENS),
]


@pytest.mark.parametrize(("net", "module", "x"), PEERS, ids=[type(module).__name__ for _, module, _ in PEERS])
def test_layer_agrees_with_torch(net, module, x):
    params = shaken(net)
    torch.testing.assert_close(net.apply(params, x), loaded(module, params)(x))


@pytest.mark.parametrize(
    ("net", "module"),
    [
        (nn.conv2d(10, 90, 3), torch.nn.Conv2d(10, 90, 3)),
        (nn.conv_transpose1d(20, 90, 4), torch.nn.ConvTranspose1d(20, 90, 4)),
        (nn.embedding(100, 80), torch.nn.Embedding(100, 80)),
    ],
)
def test_weights_start_as_torchs_do(net, module):
    assert net.init(KEY)["weight"].std() == pytest.approx(module.weight.std().item(), rel=0.08)


@pytest.mark.parametrize("bias", [False, True])
def test_a_narrow_convolution_gives_each_run_its_own_result(bias):
    net, x = nn.conv2d(8, 3, 3, bias=bias), normal(0, 2, 8, 4, 4)
    step = torch.func.grad_and_value(lambda params, x: net.apply(params, x).sin().sum(), (0, 1))
    runs = vmap(net.init)(random.split(KEY))
    assert_close(tree.take(vmap(step, (0, None))(runs, x), 1), step(tree.take(runs, 1), x))


@pytest.mark.parametrize("x", [IMAGES, SIGNALS, SIGNALS[..., 0]], ids=["images", "signals", "rows"])
def test_batch_norm_follows_torchs_statistics(x):
    net = nn.batch_norm(4, momentum=0.3, **F64)
    params = {**shaken(net), "buffers": net.init(KEY)["buffers"]}
    module = loaded((torch.nn.BatchNorm2d if x.ndim == 4 else torch.nn.BatchNorm1d)(4, momentum=0.3), params)
    for batch in x, 3 * x + 2:
        y, params = net.update(params, batch, KEY)
        torch.testing.assert_close(y, module(batch))
    torch.testing.assert_close(params["buffers"], {"mean": module.running_mean, "variance": module.running_var})
    torch.testing.assert_close(net.apply(params, x[:1]), module.eval()(x[:1]))


def test_batch_norm_at_an_offset_and_on_a_constant_channel():
    net, x = nn.batch_norm(2, momentum=1), torch.tensor([[7001, 0.1], [7002, 0.1], [7003, 0.1]])
    _, params = net.update(net.init(KEY), x, KEY)
    assert params["buffers"]["variance"].tolist() == pytest.approx([1, 0], abs=1e-6)
    assert_close(net.apply(params, x), torch.tensor([[-1.0, 0], [0, 0], [1, 0]]))


def test_running_statistics_are_differentiable():
    net = nn.batch_norm(4, **F64)

    def inferred(x):
        return net.apply(net.update(net.init(KEY), x, KEY)[1], SIGNALS)

    assert torch.autograd.gradcheck(inferred, IMAGES.clone().requires_grad_(), fast_mode=True)


def test_half_precision_statistics_keep_moving():
    net = nn.batch_norm(1, momentum=0.001, dtype=torch.bfloat16)
    params = net.init(KEY)
    for _ in range(100):
        _, params = net.update(params, torch.tensor([[-1.0], [1.0]]), KEY)
    assert params["buffers"]["variance"] == pytest.approx(1.0952, abs=2e-3)


@pytest.mark.parametrize("causal", [False, True])
def test_transformer_agrees_with_torch(causal):
    net = nn.transformer(8, 2, 2, hidden=12, causal=causal, **F64)
    params, x = shaken(net), SEQUENCES
    for mixing, dense in zip(params[:-1:2], params[1::2], strict=True):
        (norm1, attention), (norm2, first, _, second) = mixing["body"], dense["body"]
        layer = torch.nn.TransformerEncoderLayer(8, 2, 12, 0.0, "gelu", batch_first=True, norm_first=True).double()
        loaded(layer.norm1, norm1), loaded(layer.norm2, norm2)
        for module, own in (
            (layer.linear1, first),
            (layer.linear2, second),
            (layer.self_attn.out_proj, attention["out"]),
        ):
            loaded(module, {"weight": own["weight"].T, "bias": own["bias"]})
        loaded(
            layer.self_attn, {"in_proj_weight": attention["qkv"]["weight"].T, "in_proj_bias": attention["qkv"]["bias"]}
        )
        x = layer(x, src_mask=torch.ones(3, 3).triu(1).bool() if causal else None)
    torch.testing.assert_close(net.apply(params, SEQUENCES), loaded(torch.nn.LayerNorm(8), params[-1])(x))


@pytest.mark.parametrize(("causal", "seen"), [(True, range(1, 16)), (False, range(8, 23))])
def test_what_a_temporal_cnn_sees(causal, seen):
    net = nn.temporal_cnn([1, 4, 4, 4], causal=causal, norm="layer", activation=nn.tanh, **F64)
    slopes = grad(lambda x: net.apply(shaken(net), x)[0, 0, 15])(normal(0, 1, 1, 30, **F64))
    assert slopes.flatten().nonzero().flatten().tolist() == list(seen)


def test_patches_are_those_of_unfold_and_go_back():
    patches = nn.patchify(IMAGES, 2)
    assert patches.equal(F.unfold(IMAGES, 2, stride=2).mT)
    assert nn.unpatchify(patches, 2, (6, 8)).equal(IMAGES)


def test_positions_start_as_sinusoids():
    net = nn.positions(5, 4)
    expected = torch.stack([f(torch.tensor(angle)) for angle in (2, 0.02) for f in (torch.sin, torch.cos)])
    assert_close(net.apply(net.init(KEY), torch.ones(1, 3, 4))[0, 2], 1 + expected)


def test_vit_knows_where_a_patch_is():
    net = nn.vit((4, 6, 8), 2, 8, 1, 2, **F64)
    params = net.init(KEY)
    assert (net.apply(params, IMAGES) - net.apply(params, IMAGES.roll(2, 3))).abs().max() > 0.01


def test_residual_adds_and_carries_the_state_of_both_paths():
    net = nn.residual(nn.batch_norm(4, momentum=1, **F64), torch.tanh, shortcut=nn.batch_norm(4, momentum=0.5, **F64))
    y, params = net.update(net.init(KEY), SIGNALS, KEY)
    standard = F.batch_norm(SIGNALS, None, None, training=True)
    assert_close(y, standard + standard.tanh())
    assert_close(params["body"][0]["buffers"]["mean"], SIGNALS.mean((0, 2)))
    assert_close(params["shortcut"]["buffers"]["mean"], SIGNALS.mean((0, 2)) / 2)


NETS = {
    "images": (
        nn.sequential(
            nn.cnn([4, 8], stride=1, activation=nn.silu, pool=nn.max_pool(2), **F64),
            nn.conv_transpose2d(8, 2, 4, stride=2, **F64),
            nn.cnn([2, 3], norm="batch", activation=nn.tanh, pool=nn.avg_pool(2), **F64),
        ),
        IMAGES,
    ),
    "signals": (
        nn.sequential(
            nn.temporal_cnn([4, 3, 3], causal=True, norm="layer", activation=nn.gelu, pool=nn.max_pool(2), **F64),
            nn.conv_transpose1d(3, 4, 4, stride=2, **F64),
            nn.temporal_cnn([4, 8], norm="group", activation=nn.gelu, pool=nn.global_avg_pool, **F64),
            nn.batch_norm(8, **F64),
        ),
        SIGNALS,
    ),
    "vit": (nn.vit((4, 6, 8), 2, 8, 1, 2, dropout_rate=0.1, **F64), IMAGES),
    "tokens": (nn.sequential(nn.embedding(7, 4, **F64), nn.transformer(4, 1, 2, causal=True, **F64)), TOKENS),
}


def objective(net, x, penalty):
    def value(params, x):
        return net.apply(params, x, KEY).sin().sum()

    if not penalty:
        return lambda params: value(params, x)
    if not x.is_floating_point():
        return lambda params: sum(g.square().sum() for g in tree.leaves(grad(value)(params, x)))
    return lambda params: grad(value, 1)(params, x).square().sum()


@pytest.mark.parametrize("penalty", [False, True], ids=["first", "second"])
@pytest.mark.parametrize("name", NETS)
def test_derivatives_batch_over_runs_and_match_finite_differences(name, penalty):
    net, x = NETS[name]
    loss, runs = objective(net, x, penalty), [shaken(net, key) for key in random.split(KEY)]
    slopes = tree.take(vmap(grad(loss))(tree.stack(runs)), 1)
    assert_close(slopes, grad(loss)(runs[1]), rtol=1e-8, atol=1e-9)
    ahead, behind = (loss(tree.map(lambda p, d, h=h: p + h * d, runs[1], runs[0])) for h in (1e-6, -1e-6))
    along = sum(tree.leaves(tree.map(lambda g, d: (g * d).sum(), slopes, runs[0])))
    assert along == pytest.approx(float(ahead - behind) / 2e-6, rel=1e-5)


@pytest.mark.parametrize("name", ["images", "tokens"])
def test_a_traced_gradient_is_right_at_other_inputs(name):
    net, x = NETS[name]
    step = vmap(grad(lambda params, x: objective(net, x, False)(params)))
    first, second = (vmap(net.init)(random.split(key)) for key in random.split(KEY))
    x = torch.stack([x, x.flip(0)])
    assert_close(make_fx(step)(first, x)(second, x.flip(-1)), step(second, x.flip(-1)))


@pytest.mark.parametrize("name", NETS)
def test_per_example_gradients_are_those_of_each_loss(name):
    net, x = NETS[name]
    params = shaken(net)

    def loss(params, key, x):
        y, params = nn.forward(net, params, x, key)
        return y.sin().flatten(1).sum(1), {}, params

    found = tree.paths(fu.per_example.gradients(loss, params, KEY, x))
    expected = tree.paths(grad(lambda params: loss(params, KEY, x)[0][3])(params))
    trained = [path for path in expected if "buffers" not in path]
    assert_close([found[path][3] for path in trained], [expected[path] for path in trained], rtol=1e-8, atol=1e-9)
    with pytest.raises(ValueError, match="does not fit"):
        fu.per_example.gradients(loss, params, KEY, x, method="dense")


@pytest.mark.parametrize("token", [7, -1])
def test_a_token_outside_the_table_does_not_read_another_runs(token):
    net = nn.embedding(7, 2)
    with pytest.raises(RuntimeError, match=f"index {token} is out of bounds"):
        vmap(net.apply)(vmap(net.init)(random.split(KEY, 3)), torch.tensor([[0], [token], [0]]))


def test_images_of_any_dtype_are_cast():
    x = random.randint(KEY, (2, 1, 4, 4), 0, 256).to(torch.uint8)
    for net in nn.cnn([1, 4]), nn.vit((1, 4, 4), 2, 4, 1, 1), nn.avg_pool(2), nn.batch_norm(1), nn.group_norm(1, 1):
        assert_close(net.apply(net.init(KEY), x), net.apply(net.init(KEY), x.float()))


def run(net, *shape):
    return net.apply(net.init(KEY), torch.zeros(shape), KEY)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: run(nn.conv2d(3, 2, 3), 5, 8, 8, 3), r"\[n, 3, height, width\], channels first"),
        (lambda: run(nn.conv2d(8, 2, 3), 8, 8, 8), "channels first"),
        (lambda: nn.conv1d(1, 2, 3, causal=True, padding=1), "leave `padding` out"),
        (lambda: nn.conv2d(1, 2, torch.tensor(3)), "`kernel` must be a Python int"),
        (lambda: run(nn.batch_norm(2), 1, 2, 1, 1), "more than one value per channel"),
        (lambda: nn.batch_norm(2, momentum=1.5), "momentum"),
        (lambda: nn.group_norm(3, 4), "`groups` must divide"),
        (lambda: run(nn.group_norm(2, 2), 5, 2), "one value in each group"),
        (lambda: run(nn.max_pool(2), 5, 4), "`max_pool` takes"),
        (lambda: run(nn.global_avg_pool, 5, 4), "axes to average"),
        (lambda: run(nn.residual(nn.linear(3, 1)), 5, 3), "`shortcut`"),
        (lambda: run(nn.embedding(3, 2), 5), "takes integers"),
        (lambda: run(nn.positions(3, 2), 1, 4, 2), "`length` of 3"),
        (lambda: nn.attention(6, 4), "`heads` must divide"),
        (lambda: run(nn.attention(4, 2), 5, 4), r"\[n, time, 4\]"),
        (lambda: nn.cnn([1]), "`channels`"),
        (lambda: nn.cnn([1, 2, 3], stride=[1]), "`stride`"),
        (lambda: nn.cnn([1, 2], norm=True), "`norm`"),
        (lambda: nn.temporal_cnn([1, 2], causal=True, norm="group"), "see the future"),
        (lambda: nn.vit((1, 28, 28), 5, 4, 1, 1), "`patch` must divide"),
        (lambda: run(nn.vit((1, 4, 8), 2, 4, 1, 1), 1, 1, 8, 4), "built for images"),
        (lambda: nn.patchify(IMAGES, 4), "`patch`=4 divides"),
        (lambda: nn.unpatchify(nn.patchify(IMAGES, 2), 2, 6), "are not 6 × 6"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
