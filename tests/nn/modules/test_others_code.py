"""Modules that sample, or that come from transformers."""

import copy

import pytest
import torch
import torch.distributions as D
import torch.nn.functional as F
from torch import nn
from torch.func import grad, vmap

import fnunsup as fu
from fnunsup import random, tree
from fnunsup.nn import from_module, to_module
from tests.helpers import assert_close, assert_equal, normal
from tests.nn.modules.test_from_module import KEY, KEYS, Custom

X = normal(0, 6, 4)


def by_run(net, runs, *inputs):
    """The outputs, and the gradients of their weighted sum. Every argument has a row for each run."""

    def total(params, *inputs):
        y = net.apply(params, *inputs)
        return weighted(y), y

    return vmap(grad(total, has_aux=True))(runs, *inputs)[::-1]


def weighted(y):
    return (y * torch.arange(y.numel(), dtype=y.dtype).view_as(y).cos()).sum()


def assert_is_the_modules(y, slopes, module, wanted, **tolerances):
    weighted(wanted).backward()
    theirs = {
        name.replace(".", "/"): torch.zeros_like(x) if x.grad is None else x.grad
        for name, x in module.named_parameters()
    }
    assert_close((y, {path: tree.paths(slopes)[path] for path in theirs}), (wanted, theirs), **tolerances)


@pytest.mark.parametrize(
    ("draw", "method", "noise"),
    [
        (lambda h: D.Normal(h, h.exp()).rsample(), "normal_", lambda key: random.normal(key, (6, 3))),
        *[
            (
                lambda h, hard=hard: F.gumbel_softmax(h, 0.7, hard, dim=0),
                "exponential_",
                lambda key: -random.uniform(key, (6, 3), dtype=torch.float64).log().float(),
            )
            for hard in (False, True)
        ],
    ],
)
def test_a_sampling_module_is_itself_with_the_keys_noise(draw, method, noise, monkeypatch):
    module = Custom(lambda self, x: draw(self.linear(x)), linear=nn.Linear(4, 3))
    net = from_module(module)
    runs = vmap(net.init)(KEYS)
    y, slopes = tree.take(by_run(net, runs, X.expand(len(KEYS), 6, 4), KEYS), 1)
    shared = vmap(lambda key: net.apply(tree.take(runs, 1), X, key))(KEYS)
    assert_close(shared[1], y)
    assert not shared[0].equal(shared[1])
    theirs = to_module(module, tree.take(runs, 1))
    monkeypatch.setattr(torch.Tensor, method, lambda x: x.copy_(noise(random.fold_in(KEYS[1], 1))))
    assert_is_the_modules(y, slopes, theirs, theirs(X))


@pytest.mark.parametrize("family", [D.Dirichlet, lambda a: D.Gamma(a, a), D.OneHotCategoricalStraightThrough])
def test_a_module_draws_as_sample_does(family):
    net = from_module(Custom(lambda self, x: family(x.exp()).rsample()))
    sampled = net._replace(apply=lambda params, x, key: random.sample(key, family(x.exp())))
    slopes = [vmap(grad(lambda x, key, n=n: weighted(n.apply({}, x, key))), (None, 0))(X, KEYS) for n in (net, sampled)]
    assert_equal(*slopes)
    assert slopes[0].any()


def tiny(name):
    """A model of transformers in float64 and without dropout."""
    import transformers

    bert = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    options = {
        "Bert": bert | {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0},
        "DistilBert": {"dim": 8, "hidden_dim": 8, "n_layers": 2, "n_heads": 2, "dropout": 0, "attention_dropout": 0},
        "GPT2": {"n_embd": 8, "n_layer": 2, "n_head": 2, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
        "T5": {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 2, "num_heads": 2, "dropout_rate": 0},
        "Llama": bert | {"num_key_value_heads": 1},
        "OPT": {"hidden_size": 8, "ffn_dim": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "dropout": 0},
    }[name]
    config = getattr(transformers, f"{name}Config")(vocab_size=20, bos_token_id=1, eos_token_id=2, **options)
    kind = getattr(transformers, "GPT2LMHeadModel" if name == "GPT2" else f"{name}Model")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return kind(config).double()


def text(name, rows=6):
    """Rows of different lengths. The last is padded on the left."""
    tokens = random.randint(KEY, (rows, 5), 3, 20)
    mask = (torch.arange(5) <= torch.arange(rows)[:, None] % 5).long()
    mask[-1] = mask[-1].flip(0)
    return {"input_ids": tokens, "attention_mask": mask} | (
        {"decoder_input_ids": tokens[:, :3]} if name == "T5" else {}
    )


@pytest.mark.slow
@pytest.mark.filterwarnings(
    "error:checkpointing saves no memory", "ignore:`gradient_checkpointing_enable` is deprecated"
)
@pytest.mark.parametrize("name", ["Bert", "DistilBert", "GPT2", "T5", "Llama", "OPT"])
def test_a_padded_batch_gives_each_run_the_models_own_outputs_and_gradients(name):
    model, batches = tiny(name), tree.map(lambda x: x.unflatten(0, (2, 3)), text(name))
    saving = copy.deepcopy(model)
    saving.gradient_checkpointing_enable({"use_reentrant": name in ("Bert", "Llama")})
    for module, inputs in (model, batches), (saving, batches), (model, {**batches, "attention_mask": None}):
        net, inputs = from_module(module, pretrained=True, output=0), {k: x for k, x in inputs.items() if x is not None}
        runs = tree.map(lambda x: torch.stack([x, 1.5 * x if x.is_floating_point() else x]), net.init(KEY))
        buffers = {"buffers": net.init(KEY)["buffers"]} if runs.pop("buffers", None) else {}
        own = net._replace(apply=lambda params, *args: net.apply(params | buffers, *args))  # noqa: B023
        y, slopes = tree.take(by_run(own, runs, inputs, KEYS[:2]), 1)
        theirs = to_module(module, tree.take(runs, 1)).train()
        assert_is_the_modules(y, slopes, theirs, theirs(**tree.take(inputs, 1))[0], rtol=1e-5, atol=1e-7)


@pytest.mark.slow
def test_a_sweep_on_padded_text_is_traced_and_agrees_with_fit(tmp_path, name="Bert"):
    net = from_module(tiny(name), pretrained=True, output=0)

    def make():
        def loss(params, key, batch):
            y, params = fu.nn.forward(net, params, batch, key)
            return (y[..., 0] * batch["attention_mask"]).sum(1), {}, params

        return fu.descend(loss, lambda key, data: net.init(key), fu.optim.sgd(0.01))

    options = {"batch_size": 3, "progress": False}
    runs = fu.sweep(make, text(name), seeds=2, steps=3, checkpoint=tmp_path, **options)
    assert_close(runs[1].params, fu.fit(random.key(1), make(), text(name), steps=3, **options).params)
