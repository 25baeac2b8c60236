import math

import pytest
import torch
import torch.nn.functional as F

import fnunsup as fu
from fnunsup import nn, objectives
from fnunsup.models import masked_tokens
from fnunsup.testing import check_objective
from tests.helpers import assert_close, assert_equal, normal, run_script

KEY = fu.random.key(0)
TOKENS = fu.random.randint(KEY, (7, 6), 0, 5)
HIDDEN = (normal(1, 7, 6) > 0) | (torch.arange(6) == 0)


def test_the_loss_is_torchs_cross_entropy_on_the_hidden_positions():
    def reference(logits, tokens, hidden):
        return torch.stack([F.cross_entropy(*row) for row in zip(logits, tokens.where(hidden, -100), strict=True)])

    check_objective(objectives.masked_cross_entropy, normal(0, 7, 6, 5), TOKENS, HIDDEN, reference=reference)


def test_a_row_with_nothing_hidden_gives_zero_and_a_zero_gradient_whatever_it_holds():
    logits = torch.tensor([[[math.nan, -math.inf]], [[0.0, 0.0]]], requires_grad=True)
    losses = objectives.masked_cross_entropy(logits, torch.tensor([[-100], [1]]), torch.tensor([[False], [True]]))
    assert losses.tolist() == pytest.approx([0, math.log(2)])
    assert torch.autograd.grad(losses.sum(), logits)[0].tolist() == [[[0, 0]], [[0.5, -0.5]]]


def test_masks_are_uniform_have_the_asked_count_and_spare_padding():
    model = masked_tokens.cnn(3, 4, pad=0)
    tokens = (torch.arange(20) < torch.tensor([20, 10, 2, 0])[:, None]).long()
    hidden = masked_tokens.choose_hidden(model, KEY, tokens.repeat(2000, 1), 0.2).view(2000, 4, 20)
    assert (hidden.sum(2) == torch.tensor([4, 2, 1, 0])).all()
    assert_close(hidden.float().mean(0), tokens * torch.tensor([0.2, 0.2, 0.5, 0])[:, None], atol=0.04)
    assert not hidden[:, tokens == 0].any()


@pytest.mark.parametrize("model", [masked_tokens.cnn(5, 4), masked_tokens.transformer(5, 6, 4, 1, 2)])
def test_hidden_tokens_change_no_prediction_and_the_others_do(model):
    params = masked_tokens.init(model, KEY)
    logits, others = masked_tokens.logits(model, params, TOKENS, HIDDEN), (TOKENS + 1) % 5
    assert_equal(masked_tokens.logits(model, params, others.where(HIDDEN, TOKENS), HIDDEN), logits)
    assert not torch.allclose(masked_tokens.logits(model, params, TOKENS.where(HIDDEN, others), HIDDEN), logits)
    assert_equal(masked_tokens.fill(model, params, TOKENS.numpy(), HIDDEN), logits.argmax(2).where(HIDDEN, TOKENS))
    assert masked_tokens.encode(model, params, TOKENS.to(torch.uint8)).shape == (7, 6, 4)


def test_training_learns_a_cycle_and_cannot_learn_noise():
    model = masked_tokens.cnn(4, 12, [1, 1])
    cycle = (fu.random.randint(KEY, (4000, 1), 0, 4) + torch.arange(12)) % 4
    data = {0: cycle, 1: fu.random.randint(KEY, (4000, 12), 0, 4)}
    runs = fu.sweep(
        lambda: masked_tokens.algorithm(model, fu.optim.adam(0.02), rate=0.2, held_out_rate=0.1),
        lambda config: data[config["seed"]][500:],
        held_out=lambda config: data[config["seed"]][:500],
        seeds=2,
        steps=60,
        batch_size=32,
        progress=False,
    )
    assert runs[0].final("val/accuracy") == 1
    assert runs[1].history["loss"][-20:].mean() == pytest.approx(math.log(4), abs=0.1)  # a leak would go below
    assert runs[1].final("val/accuracy") == pytest.approx(0.25, abs=0.06)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16])
def test_narrow_tokens_act_as_wide_ones(dtype):
    model = masked_tokens.cnn(257, 4, [1], pad=256)  # which a byte would take for 0

    def outcome(tokens):
        run = fu.fit(
            KEY, masked_tokens.algorithm(model, fu.optim.adam()), tokens, steps=2, batch_size=4, progress=False
        )
        return (
            run.history,
            masked_tokens.fill(model, run.params, tokens, HIDDEN),
            masked_tokens.encode(model, run.params, tokens),
        )

    assert_equal(outcome(TOKENS.to(dtype)), outcome(TOKENS))


def test_batch_statistics_are_carried():
    model = masked_tokens.Model(nn.sequential(lambda x: x.mT, nn.batch_norm(4), lambda x: x.mT), 5, 4)
    run = fu.fit(KEY, masked_tokens.algorithm(model, fu.optim.sgd(0.0)), TOKENS, steps=1, progress=False)
    assert run.params.encoder[1]["buffers"]["mean"].ne(0).all()


def test_bad_input_is_named():
    model, adam = masked_tokens.cnn(5, 4), fu.optim.adam()
    params = masked_tokens.init(model, KEY)
    with pytest.raises(ValueError, match="`data` has the token 5"):  # which would pass for the mask symbol
        fu.fit(KEY, masked_tokens.algorithm(model, adam), TOKENS + 1, steps=1)
    with pytest.raises(ValueError, match="integer tokens"):
        masked_tokens.encode(model, params, TOKENS.float())
    with pytest.raises(TypeError, match="`hidden` must be boolean"):
        masked_tokens.fill(model, params, TOKENS, HIDDEN.long())
    with pytest.raises(ValueError, match="`rate` must be in"):
        masked_tokens.algorithm(model, adam, rate=15)
    with pytest.raises(ValueError, match="`pad` must be a token"):
        masked_tokens.init(model._replace(pad=5), KEY)
    with pytest.raises(ValueError, match="`encoder` must keep the shape"):
        masked_tokens.fill(model._replace(encoder=nn.flatten), params, TOKENS, HIDDEN)
    with pytest.raises(ValueError, match="hidden `tokens` must be from 0 to 3"):
        objectives.masked_cross_entropy(normal(0, 7, 6, 4), TOKENS, HIDDEN)


@pytest.mark.slow
def test_the_scripts_baseline_is_exact_on_a_cycle(tmp_path):
    (tmp_path / "cycle.txt").write_text("abcdefg" * 3000)
    metrics = run_script("masked_text.py", tmp_path, "--quick", "--data", tmp_path / "cycle.txt")
    assert metrics["neighbour_accuracy"] > 0.97  # either neighbour is enough, and both are hidden 2% of the time
    assert metrics["commonest_accuracy"] == pytest.approx(1 / 7, abs=0.06)
    assert metrics["masked_accuracy"] > 0.9


@pytest.mark.parametrize("name", ["data", "held_out"])
def test_rows_of_padding_alone_are_refused_since_they_would_lower_the_means(name):
    tokens = torch.tensor([[1, 2, 0], [2, 0, 0]])
    inputs = {"data": tokens, "held_out": tokens, name: torch.cat([tokens[:1], 0 * tokens[:1]])}
    algorithm = masked_tokens.algorithm(masked_tokens.cnn(3, 4, [1], pad=0), fu.optim.adam())
    with pytest.raises(ValueError, match=f"`{name}` has rows of nothing but `pad`"):
        fu.fit(KEY, algorithm, **inputs, steps=1, progress=False)
