"""Diffusion conditioned on padded sequences. One word of each prompt says what to draw, and the rest is noise."""

import pytest
import torch

import fnunsup as fu
from fnunsup.models import diffusion, latent_diffusion
from tests.helpers import assert_close, assert_equal, normal

KEY, ROWS = fu.random.key(0), 512
WORDS = 2 * torch.eye(6)  # the first two name a picture
PICTURES = torch.tensor([[1.0, 1, -1, -1], [-1, 1, -1, 1]])
Y = torch.arange(ROWS) % 2
X = PICTURES[Y] + 0.1 * normal(0, ROWS, 4)


def prompts(key, y):
    """Of one to four words. The padding names the other picture."""
    word_key, length_key, place_key = fu.random.split(key, 3)
    lengths, places = fu.random.randint(length_key, (len(y), 1), 1, 5), torch.arange(4)
    naming = places == (fu.random.uniform(place_key, (len(y), 1)) * lengths).long()
    words = torch.where(naming, y[:, None], fu.random.randint(word_key, (len(y), 4), 2, 6))
    return WORDS[torch.where(places < lengths, words, 1 - y[:, None])], places < lengths


TOKENS, MASK = PROMPTS = prompts(KEY, Y)
ROW_MODEL = diffusion.mlp(4, [16], token_size=6, embedding=8, heads=2)


def briefly(model=ROW_MODEL, data=(X, PROMPTS), method=diffusion, **options):
    algorithm = method.algorithm(model, fu.optim.adam(0.05), **options)
    return fu.unroll(KEY, algorithm, data, steps=4, batch_size=16)[0].params


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", [diffusion.unet((1, 2, 2), [8], token_size=6, embedding=8, heads=2), ROW_MODEL._replace(target="flow")]
)
def test_samples_obey_new_prompts_with_every_seed(model):
    algorithm = diffusion.algorithm(model, fu.optim.adam(fu.optim.cosine(2e-2, 300)), condition_dropout=0.2)
    data = X.view(-1, *model.shape), PROMPTS
    runs = fu.sweep(lambda: algorithm, data, seeds=3, steps=300, batch_size=64, progress=False)
    y = Y[:200]
    for run in runs:

        def obeying(guidance, params=run.params):
            x = diffusion.sample(model, params, KEY, 200, prompts(fu.random.key(1), y), guidance=guidance, steps=10)
            distances, drawn = torch.cdist(x.flatten(1), PICTURES).min(1)
            assert distances.median() < 0.5
            return (drawn == y).float().mean()

        assert 0.35 < obeying(0) < 0.65
        assert 0.95 < obeying(1) <= obeying(3)


def test_a_dropped_prompt_is_an_empty_one_and_guidance_moves_away_from_it():
    params, x, t = briefly(), normal(1, 5, 4), torch.full((5,), 600)
    own = TOKENS[:5], MASK[:5]
    none, plain, strong = (diffusion.denoiser(ROW_MODEL, params, own, guidance=w)(x, t) for w in (0, 1, 3))
    assert (plain - none).abs().max() > 1e-3
    assert_close(strong, 3 * plain - 2 * none)
    assert_close(diffusion.denoiser(ROW_MODEL, params, (own[0], own[1] & False))(x, t), none)
    dropped = diffusion.loss(ROW_MODEL, params, KEY, (X, PROMPTS), condition_dropout=1)[0]
    assert_equal(dropped, diffusion.loss(ROW_MODEL, params, KEY, (X, (TOKENS, MASK & False)), condition_dropout=0)[0])


def test_one_prompt_serves_all_rows_however_it_is_padded():
    params, words = briefly(), TOKENS[0, :2]
    padded = torch.cat([words, words * torch.nan]), torch.tensor([1, 1, 0, 0])
    wanted = diffusion.sample(ROW_MODEL, params, KEY, 3, words.expand(3, 2, 6), steps=3)
    for prompt in words, words.numpy(), padded, (padded[0][None], padded[1][None]):
        assert_close(diffusion.sample(ROW_MODEL, params, KEY, 3, prompt, steps=3), wanted)


def test_a_net_that_ignores_the_mask_sees_nothing_of_padding():
    layer = fu.nn.linear(6, 4)
    net = fu.nn.Net(layer.init, lambda params, inputs, key=None: layer.apply(params, inputs[2].sum(1)))
    model = diffusion.Model(net, (4,), token_size=6)
    assert_equal(briefly(model), briefly(model, (X, (TOKENS + 5 * ~MASK[..., None], MASK))))


def test_latent_diffusion_passes_the_prompts_on():
    model = latent_diffusion.Model(torch.neg, torch.neg, ROW_MODEL)
    params = briefly(model, (-X, PROMPTS), latent_diffusion)
    assert_equal(params, briefly())
    options = {"condition": (TOKENS[:3], MASK[:3]), "guidance": 2, "steps": 3}
    found = latent_diffusion.sample(model, params, KEY, 3, **options)
    assert_equal(found, -diffusion.sample(ROW_MODEL, params, KEY, 3, **options))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: diffusion.mlp(4, [4], classes=2, token_size=6), "`token_size` without `classes`"),
        (lambda: briefly(data=(X, TOKENS, MASK)), r"`data` to be \(x, \(tokens, mask\)\)"),
        (lambda: briefly(data=(X, (TOKENS[..., 0].long(), MASK))), "must be embeddings"),
        (lambda: diffusion.sample(ROW_MODEL, briefly(), KEY, 3), "needs a `condition`"),
        (lambda: diffusion.sample(ROW_MODEL, briefly(), KEY, 3, TOKENS[:2]), r"\[3, length, 6\]"),
        (lambda: diffusion.sample(ROW_MODEL, briefly(), KEY, 3, TOKENS[0] / 0), "`condition` has NaN"),
        (
            lambda: diffusion.denoiser(ROW_MODEL, briefly(condition_dropout=0), TOKENS, guidance=2),
            "`condition_dropout`",
        ),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
