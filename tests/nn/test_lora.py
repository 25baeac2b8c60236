"""Adapters against peft, and against nets whose weights are merged by hand."""

import copy

import pytest
import torch
from torch import nn
from torch.func import grad, vmap

import fnunsup as fu
from fnunsup import random, tree
from fnunsup.nn import from_module, lora, merge_lora, to_module
from fnunsup.train.backends.meter import Meter
from tests.helpers import assert_close, assert_equal, normal
from tests.laws.cases.networks import shrinking
from tests.nn.modules.test_from_module import KEY, KEYS, Custom
from tests.nn.modules.test_others_code import by_run, text, tiny, weighted


def moved(params):
    """As after some training."""
    return tree.map(lambda x: x + 0.1 * normal(x.numel(), *x.shape) if x.is_floating_point() else x, params)


def tied():
    module = Custom(lambda self, x: self.head(self.inner(self.table(x))), table=nn.Embedding(7, 4))
    module.inner, module.head = nn.Linear(4, 4), nn.Linear(4, 7)
    module.head.weight = module.table.weight
    return module


def attending():
    return Custom(
        lambda self, x: self.layer(x, x[:2], x[:2])[0] + self.layer(x, x, x)[0], layer=nn.MultiheadAttention(4, 2)
    )


def of_module(module):
    return from_module(module.double(), pretrained=True)


TOKENS, IMAGES, ROWS = random.randint(KEY, (3, 5), 0, 7), normal(0, 3, 2, 4, 4), normal(0, 3, 5, 4)
CASES = {
    "convolutions": (
        lambda: of_module(nn.Sequential(nn.Conv2d(2, 4, 3, 2, 1), nn.ConvTranspose2d(4, 2, 3, 2))),
        IMAGES,
        None,
    ),
    "groups": (lambda: of_module(nn.Conv2d(2, 4, 3, groups=2)), IMAGES, None),
    "tied": (lambda: of_module(tied()), TOKENS, ["head", "inner"]),
    "attention": (lambda: of_module(attending()), ROWS, None),
    "frozen": (lambda: of_module(nn.Linear(4, 3).requires_grad_(False)), ROWS, None),
    "transposed": (
        lambda: of_module(Custom(lambda self, x: x @ self.a.weight.T + self.a.weight.sum(), a=nn.Linear(4, 3))),
        ROWS,
        "a",
    ),
    "vit": (lambda: fu.nn.vit((2, 4, 4), 2, 4, 1, 2), IMAGES, None),
    "cnn": (lambda: fu.nn.spectral_norm(fu.nn.cnn([2, 4], norm="batch")), IMAGES, None),
    "mixed": (
        lambda: fu.nn.sequential(fu.nn.embedding(7, 4), of_module(nn.Sequential(nn.Linear(4, 3)))),
        TOKENS,
        ["0", "1.0"],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_adapters_act_as_merged_weights_in_outputs_and_gradients(name):
    build, x, targets = CASES[name]
    original = build()
    base = original.init(KEY)
    net = lora(original, rank=2, targets=targets, scale=1.5, base=base)
    assert_close(net.apply(net.init(KEY), x), original.apply(base, x))
    runs = moved(vmap(net.init)(KEYS))
    merged = net._replace(apply=lambda params, x: original.apply(merge_lora(net, params), x))
    ours, wanted = (by_run(own, runs, x.expand(len(KEYS), *x.shape)) for own in (net, merged))
    assert_close(ours, wanted)
    assert all(slope.any() for path, slope in tree.paths(ours[1]).items() if path[-1] in "AB")


def test_each_seed_draws_its_own_start_on_the_dense_layers():
    runs = tree.paths(vmap(lora(of_module(tied()), rank=3).init)(KEYS))
    assert {path: x.shape[1:] for path, x in runs.items()} == {"inner/weight/A": (3, 4), "inner/weight/B": (4, 3)}
    assert not runs["inner/weight/B"].any() and runs["inner/weight/A"].unique().numel() == 12 * len(KEYS)
    assert 0.4 < runs["inner/weight/A"].abs().max() < 0.5


WIDE = {
    "linear": (lambda: of_module(nn.Linear(256, 256)), (2, 256)),
    "swapped": (
        lambda: of_module(
            Custom(lambda self, x: self.a(x.transpose(0, 1)).transpose(0, 1).sin(), a=nn.Linear(256, 256))
        ),
        (2, 2, 256),
    ),
    "attention": (lambda: of_module(nn.TransformerDecoderLayer(256, 2, 256, 0.0)), None),
    "convolution": (lambda: of_module(nn.Conv2d(128, 128, 2)), (1, 128, 2, 2)),
    "ours": (lambda: fu.nn.transformer(256, 1, 2, hidden=256, dtype=torch.float64), (2, 1, 256)),
    "encoder": (
        lambda: from_module(nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 2, 256, batch_first=True), 2)),
        (2, 3, 256),
    ),
}


@pytest.mark.parametrize(("name", "targets"), [*((name, None) for name in WIDE), ("encoder", "linear1")])
def test_no_weight_is_formed_for_each_run(name, targets):
    class Largest(Meter):
        size = 0

        def _count(self, change):
            self.size = max(self.size, change)

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert func is not torch.ops.aten.bmm.default or args[1].numel() < 256 * 256, "a product for each run"
            return super().__torch_dispatch__(func, types, args, kwargs)

    build, shape = WIDE[name]
    original = build()
    net = lora(original, rank=2, targets=targets, base=original.init(KEY) if name == "ours" else None)
    x = normal(0, 3, *shape) if shape else (normal(0, 3, 2, 2, 256), normal(1, 3, 3, 2, 256))
    with Largest() as meter:
        lora(original, rank=2) if name != "ours" else None
        by_run(net, vmap(net.init)(KEYS[:3]), x)
    assert 0 < meter.size < 256 * 256 * 8


def test_the_scale_is_a_grid_value_and_batch_norm_keeps_each_runs_statistics(tmp_path):
    module = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout(0.1), nn.Linear(3, 2))
    module.register_buffer("table", torch.full((3, 3), -torch.inf).triu(1))
    base, before, x = from_module(module, pretrained=True), copy.deepcopy(module.state_dict()), ROWS.flatten(0, 1)

    def make(scale):
        return shrinking(lora(base, rank=2, scale=scale))(0.1)

    runs = fu.sweep(make, x, seeds=2, grid={"scale": [0.5, 2.0]}, steps=12, checkpoint=tmp_path, progress=False)
    run = runs.select(scale=2.0, seed=1)[0]
    assert_close(run.params, fu.fit(random.key(1), make(2.0), x, steps=12, progress=False).params)
    assert list(run.params["buffers"]) == ["1"] and run.params["buffers"]["1"]["running_mean"].any()
    net = lora(base, rank=2, scale=2.0)
    assert_close(to_module(module, merge_lora(net, run.params)).eval()(x), net.apply(run.params, x))
    assert_equal(module.state_dict(), before)


def test_files_hold_no_base_and_a_checkpoint_refuses_another(tmp_path):
    module, x = nn.Linear(256, 256), normal(0, 8, 256)

    def train(steps, folder):
        net = lora(from_module(module, pretrained=True), rank=1)
        options = {"checkpoint": folder and tmp_path / folder, "progress": False}
        return fu.sweep(lambda: shrinking(net)(0.1), x, seeds=2, steps=steps, **options)

    train(2, "checkpoint")
    fu.save(tmp_path / "runs", resumed := train(4, "checkpoint"))
    assert_equal(fu.load(tmp_path / "runs")[1].params, train(4, None)[1].params)
    assert resumed[1].params["weight"]["B"].any()
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < module.weight.nbytes / 2
    module.weight.data[200, 17] += 1e-3
    with pytest.raises(ValueError, match="tensors that the training step closes over"):
        train(6, "checkpoint")


def test_a_base_in_half_precision_gets_adapters_in_float32():
    module = nn.Linear(4, 3)
    exact, half = (
        lora(from_module(own, pretrained=True), rank=2) for own in (module, copy.deepcopy(module).bfloat16())
    )
    params = moved(half.init(KEY))
    assert params["weight"]["A"].dtype == torch.float32 and half.apply(params, ROWS).dtype == torch.bfloat16
    for net in half, fu.nn.mixed_precision(exact):
        assert_close(net.apply(params, ROWS).float(), exact.apply(params, ROWS), atol=0.05)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net: lora(nn.Linear(2, 2), rank=1), "`net` must be a Net"),
        (lambda net: lora(net, rank=0), "`rank` must be at least 1"),
        (lambda net: lora(net, rank=1, scale=-1.0), "`scale` must be in"),
        (
            lambda net: lora(net, rank=1, targets=["inner", "ner"]),
            r"'ner' in `targets` .* \['table', 'head', 'inner'\]",
        ),
        (lambda net: lora(net, rank=1, targets=[]), "nothing to adapt"),
        (lambda net: lora(net, rank=1, base={"encoder": net.init(KEY)}), "`base` must be one run's params"),
        (lambda net: lora(net, rank=1, base={}), "`base` must be one run's params"),
        (lambda net: lora(net, rank=1).apply(lora(net, rank=2).init(KEY), TOKENS), "for this `rank`"),
        (lambda net: merge_lora(net, {}), "the net that `lora` gave"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(of_module(tied()))


def test_freezing_an_untrained_net_warns():
    with pytest.warns(UserWarning, match="pass trained params as `base`"):
        lora(fu.nn.mlp([2, 2]), rank=1)


def convolutional():
    return nn.Sequential(nn.Conv2d(2, 4, 3, 2, 1), nn.Tanh(), nn.Flatten(), nn.Linear(16, 2)).double()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("name", "targets"), [("GPT2", ["c_attn", "mlp.c_proj"]), ("Llama", ["q_proj", "v_proj"]), ("images", ["0", "3"])]
)
def test_outputs_gradients_and_the_merge_are_pefts(name, targets):
    import peft

    module, x = (convolutional(), IMAGES.double()) if name == "images" else (tiny(name), text(name))
    output = None if name == "images" else 0
    net = lora(from_module(module, pretrained=True, output=output), rank=2, targets=targets, scale=3.0)
    params = moved(net.init(KEY))
    theirs = peft.get_peft_model(copy.deepcopy(module), peft.LoraConfig(r=2, lora_alpha=6, target_modules=targets))
    trained = {
        path.removeprefix("base_model.model.")
        .replace(".default.weight", "")
        .replace("lora_", "weight.")
        .replace(".", "/"): own
        for path, own in theirs.named_parameters()
        if own.requires_grad
    }
    assert trained.keys() == tree.paths(params).keys()
    for path, own in trained.items():
        own.data = tree.paths(params)[path].view_as(own).clone()
    weighted(wanted := theirs(x) if name == "images" else theirs(**x)[0]).backward()
    assert_close(net.apply(params, x), wanted, 1e-6, 1e-8)
    slopes = grad(lambda params: weighted(net.apply(params, x)))(params)
    assert_close(slopes, {path: own.grad.flatten(1) for path, own in trained.items()}, 1e-6, 1e-8)
    assert_close(
        to_module(module, merge_lora(net, params)).state_dict(), theirs.merge_and_unload().state_dict(), 1e-10, 1e-12
    )
