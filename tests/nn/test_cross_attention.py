"""Cross-attention against torch's, and the padding of every net that has it."""

import pytest
import torch
from torch.func import grad

import fnunsup as fu
from fnunsup import nn
from tests.helpers import assert_close, assert_equal, normal
from tests.nn.test_networks import shaken

F64 = {"dtype": torch.float64}
X, VECTOR, TOKENS = normal(0, 3, 5, 8, **F64), normal(1, 3, 2, **F64), normal(2, 3, 4, 6, **F64)
MASK = torch.tensor([[1, 1, 1, 1], [0, 1, 0, 1], [0, 0, 0, 0]]).bool()
ATTENTION = nn.cross_attention(8, 2, token_size=6, **F64)
NETS = {
    "alone": (ATTENTION, (X,)),
    "mlp": (nn.modulated_mlp(8, [4], 2, embedding=8, token_size=6, **F64), (X[:, 0], VECTOR)),
    "image": (nn.unet(1, [4, 8], 2, embedding=4, token_size=6, heads=2, **F64), (X[:, None], VECTOR)),
    "signal": (nn.unet(5, [4], 2, axes=1, embedding=4, token_size=6, **F64), (X, VECTOR)),
}


def test_it_is_torchs_multihead_attention():
    params = shaken(ATTENTION)
    peer = torch.nn.MultiheadAttention(8, 2, kdim=6, vdim=6, batch_first=True, **F64)
    keys, values = params["kv"]["weight"].T.chunk(2)
    weights = {"q_proj_weight": params["q"]["weight"].T, "k_proj_weight": keys, "v_proj_weight": values}
    weights |= {"in_proj_bias": torch.cat([params["q"]["bias"], params["kv"]["bias"]])}
    peer.load_state_dict(
        weights | {"out_proj.weight": params["out"]["weight"].T, "out_proj.bias": params["out"]["bias"]}
    )
    found = ATTENTION.apply(params, (X, TOKENS, MASK.long()))
    assert_close(found[:2], peer(X, TOKENS, TOKENS, key_padding_mask=~MASK)[0][:2], 1e-12, 1e-12)
    assert_equal(found[2], params["out"]["bias"].expand(5, 8))
    assert_close(ATTENTION.apply(params, (X, TOKENS)), peer(X, TOKENS, TOKENS)[0], 1e-12, 1e-12)


@pytest.mark.parametrize("name", NETS)
def test_neither_the_values_nor_the_amount_of_padding_matter(name):
    net, inputs = NETS[name]
    params = shaken(net)

    def outputs(tokens, mask):
        def run(params):
            y = net.apply(params, (*inputs, tokens, mask))
            return y.square().mean(), y

        return grad(run, has_aux=True)(params)

    gradients, y = wanted = outputs(TOKENS, MASK)
    assert all(gradient.abs().max() > 1e-9 for gradient in fu.tree.leaves(gradients))
    for junk in torch.nan, torch.inf:
        assert_equal(outputs(TOKENS.masked_fill(~MASK[..., None], junk), MASK), wanted)
    assert_close(outputs(torch.cat([TOKENS + 9, TOKENS], 1), torch.cat([MASK & False, MASK], 1)), wanted, 1e-9, 1e-9)
    assert_close(net.apply(params, (*(x[1:2] for x in inputs), TOKENS[1:2, 1::2], None)), y[1:2], 1e-9, 1e-9)
    changed = (outputs(-TOKENS, MASK)[1] != y).flatten(1).any(1)
    assert changed.tolist() == [True, True, False]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_row_of_padding_is_finite_in_half_precision(dtype):
    params = fu.tree.map(lambda x: x.to(dtype), shaken(ATTENTION))
    assert_equal(ATTENTION.apply(params, (100 * X, TOKENS, MASK))[2], params["out"]["bias"].expand(5, 8))


@pytest.mark.parametrize(
    ("name", "inputs", "message"),
    [
        ("alone", X, r"takes the tuple \(x, tokens, mask\)"),
        ("alone", (X, X, MASK), r"embeddings of shape \[3, length, 6\]"),
        ("alone", (X, TOKENS, MASK[:, :1]), r"of shape \(3, 4\)"),
        ("alone", (X, TOKENS, MASK.float()), "booleans or integers"),
        ("signal", (X, VECTOR), r"\(x, vector, tokens, mask\)"),
    ],
)
def test_bad_input_is_refused(name, inputs, message):
    net = NETS[name][0]
    with pytest.raises((TypeError, ValueError), match=message):
        net.apply(net.init(fu.random.key(0)), inputs)
