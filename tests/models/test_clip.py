import math

import pytest
import torch

import fnunsup as fu
from fnunsup import nn
from fnunsup.models import clip
from tests.helpers import assert_close, assert_equal, normal, run_script
from tests.laws.cases.clip import BAG

KEY, SGD = fu.random.key(0), fu.optim.sgd(0.1)
X, LINEAR = normal(0, 40, 4), nn.linear(4, 3)
MODEL, PAIRS = clip.Model(LINEAR, LINEAR), (X, X + 0.5 * normal(1, 40, 4))


def step(model=MODEL, data=PAIRS, **options):
    return fu.unroll(KEY, clip.algorithm(model, SGD, **options), data, steps=1)


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "name"), [("softmax", "CLIP"), ("sigmoid", "Siglip")])
def test_the_loss_and_its_slopes_are_those_of_transformers(loss, name):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = sizes | {"vocab_size": 9, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    config = getattr(transformers, f"{name}Config")(
        text_config=text, vision_config=sizes | {"image_size": 4, "patch_size": 2}
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        peer = getattr(transformers, f"{name}Model")(config).double()
    model = clip.Model(nn.activation(torch.clone), nn.activation(torch.clone), loss)
    params = fu.tree.map(torch.Tensor.double, clip.init(model, KEY))
    peer.load_state_dict({"logit_scale": params.log_scale[None], "logit_bias": params.bias[None]}, strict=False)
    output = peer(fu.random.randint(KEY, (6, 3), 2, 9), normal(0, 6, 3, 4, 4).double(), return_loss=True)
    output.loss.backward()
    batch = output.image_embeds.detach(), output.text_embeds.detach()
    slopes, value = torch.func.grad_and_value(lambda own: clip.loss(model, own, KEY, batch)[0].mean())(params)
    wanted = output.loss, peer.logit_scale.grad, peer.logit_bias.grad if loss == "sigmoid" else torch.zeros(())
    assert [x.item() for x in (value, slopes.log_scale, slopes.bias)] == pytest.approx([x.item() for x in wanted], 1e-9)


def test_the_temperature_starts_as_in_the_papers_and_is_clamped_but_not_stuck():
    assert clip.init(MODEL, KEY).log_scale.item() == pytest.approx(math.log(1 / 0.07))
    assert clip.init(MODEL._replace(loss="sigmoid"), KEY)[2:] == pytest.approx((math.log(10), -10))
    near = torch.tensor([[1, 0.0], [1, 0.1]])  # only a lower temperature tells them further apart
    model = clip.Model(nn.activation(torch.clone), nn.activation(torch.clone), temperature=0.01)
    assert step(model, (near, near))[0].params.log_scale.item() == pytest.approx(math.log(100))
    assert step(model, (near, near), min_temperature=0)[0].params.log_scale > math.log(100) + 0.01
    assert step(model, (near, near.flip(0)))[0].params.log_scale < math.log(100) - 0.01


@pytest.mark.slow
def test_every_seed_learns_to_match_new_sets_of_words_with_either_loss():
    """A row counts the words of its text, which is padded with other words."""
    tokens, mask = fu.random.randint(KEY, (600, 9), 0, 5), torch.arange(9) < 3 + torch.arange(600)[:, None] % 7
    counts = (torch.eye(5)[tokens] * mask[..., None]).sum(1)
    shares = (counts / counts.sum(1, keepdim=True)).unique(dim=0, return_inverse=True)[1]
    data = counts, {"tokens": tokens, "mask": mask}, shares

    def make(loss):
        return clip.algorithm(clip.Model(nn.linear(5, 3), BAG, loss), fu.optim.adam(0.05))

    train, held_out = fu.tree.take(data, slice(500)), fu.tree.take(data, slice(500, None))
    options = {"static": {"loss": ["softmax", "sigmoid"]}, "held_out": held_out, "progress": False}
    for run in fu.sweep(make, train, seeds=3, steps=150, batch_size=64, **options):
        assert run.evals["val/recall@1"][-1] > 0.7


def test_held_out_recall_is_among_all_the_rows_whatever_the_batch(tmp_path):
    model = MODEL._replace(first=nn.sequential(LINEAR, nn.batch_norm(3), nn.dropout(0.3)))
    algorithm = clip.algorithm(model, SGD, recall_at=[3], augment=fu.data.augment.jitter(1))
    for run in fu.sweep(lambda: algorithm, PAIRS, seeds=2, steps=3, batch_size=8, held_out=PAIRS, progress=False):
        assert run.params.first[1]["buffers"]["mean"].all()
        z1, z2 = clip.encode(model, run.params, PAIRS[0]), clip.encode(model, run.params, PAIRS[1], tower="second")
        assert_close(torch.cat([z1, z2]).norm(dim=1), torch.ones(80))
        ways = [(s.topk(3).indices == torch.arange(40)[:, None]).sum().item() / 40 for s in (z1 @ z2.T, z2 @ z1.T)]
        found = [run.evals[f"val/recall@3{way}"][-1].item() for way in ("/first_to_second", "/second_to_first", "")]
        assert found == pytest.approx([*ways, sum(ways) / 2])
    fu.save(tmp_path / "params", run.params)
    assert_equal(clip.encode(model, fu.load(tmp_path / "params"), X), z1)
    assert set(clip.evaluate(model, run.params, KEY, PAIRS, recall_at=())) == {"loss", "similarity", "spread"}


def test_each_augmentation_reaches_its_own_modality():
    def negated(key, x):
        return -x

    assert_equal(step(augment=negated), step(data=(-PAIRS[0], PAIRS[1])))
    assert_equal(step(augment=(None, negated)), step(data=(PAIRS[0], -PAIRS[1])))


def test_a_run_whose_temperature_underflows_fails_alone():
    def make(rate):
        model = clip.Model(nn.activation(torch.clone), nn.activation(torch.clone), temperature=1)
        return clip.algorithm(model, fu.optim.sgd(rate), min_temperature=0)

    runs = fu.sweep(make, (X, X), seeds=1, grid={"rate": [0.1, 1e4]}, steps=3, held_out=(X, X), progress=False)
    assert [run.status for run in runs] == ["finished", "diverged"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: step(data=X), r"the tuple \(first, second\)"),
        (lambda: step(MODEL._replace(loss="hinge")), "`loss` must be one of"),
        (lambda: step(MODEL._replace(temperature=0)), "`temperature` must be in"),
        (lambda: step(MODEL._replace(second=torch.nn.Linear(4, 3))), "`second` must be a Net"),
        (lambda: step(MODEL._replace(second=nn.linear(4, 2))), "one width, not 3 and 2"),
        (lambda: step(MODEL._replace(first=nn.unflatten(2, 2))), r"first tower must give \[n, width\]"),
        (lambda: step(MODEL._replace(divide_by=255), ({"x": X}, X)), "`divide_by` needs"),
        (lambda: step(recall_at=5), "`recall_at` must be a list"),
        (lambda: clip.encode(MODEL, clip.init(MODEL, KEY), X, tower="text"), "`tower` must be one of"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.slow
def test_the_script_compares_both_losses_with_cca(fashion_folder, tmp_path):
    metrics = run_script("two_modalities.py", tmp_path, "--quick", "--data", fashion_folder)
    for name in "softmax", "sigmoid", "cca":
        assert 5 * metrics["chance"] < metrics[f"{name}/recall@1"] < metrics[f"{name}/recall@10"]
    assert (tmp_path / "retrieval.png").exists()
