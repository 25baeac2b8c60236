from statistics import NormalDist

import pytest
import torch

import fnunsup as fu
from fnunsup.evaluate import memorization
from fnunsup.models import diffusion
from tests.helpers import normal

KEY = fu.random.key(0)
TRAIN, HELD_OUT, NEW = normal(0, 600, 30), normal(1, 300, 30), normal(2, 500, 30)


def test_a_few_copies_are_flagged_and_new_rows_pass():
    assert memorization(KEY, TRAIN, HELD_OUT, NEW).verdict == "passed"
    found = memorization(KEY, TRAIN, HELD_OUT, torch.cat([TRAIN[:50], NEW[50:]]))
    assert (found.verdict, found.loss_auc, found.features) == ("flagged", None, "raw values")
    assert found.copying == pytest.approx(0.1, abs=0.01)


def test_blurred_samples_pass_though_they_are_nearer_the_training_rows_than_real_ones():
    def nearest(rows):
        return fu.metrics.nearest_neighbors(TRAIN, 1, queries=rows)[1][:, 0]

    assert fu.metrics.membership_auc(nearest(0.7 * NEW), nearest(HELD_OUT)) > 0.9
    assert memorization(KEY, TRAIN, HELD_OUT, 0.7 * NEW).verdict == "passed"


def test_losses_alone_can_flag_a_model():
    found = memorization(KEY, TRAIN, HELD_OUT, NEW, losses=(normal(3, 600), normal(4, 300) + 1))
    assert found.verdict == "flagged"
    assert found.loss_auc == pytest.approx(NormalDist().cdf(0.5**0.5), abs=0.04)
    assert memorization(KEY, TRAIN, HELD_OUT, NEW, losses=(normal(3, 600) + 1, normal(4, 300))).verdict == "passed"


def test_many_copies_of_one_row_count_as_one_observation():
    found = memorization(KEY, TRAIN, HELD_OUT, TRAIN[:1].expand(100, -1))
    assert (found.verdict, found.copying) == ("inconclusive", pytest.approx(1))
    assert found.p_values["copying"] == pytest.approx(600 / 900, abs=0.05)


def test_distances_are_taken_in_the_features():
    def left_half(x):
        return x[:, :15]

    samples = torch.cat([TRAIN[:500, :15], 100 * NEW[:, 15:]], 1)
    assert memorization(KEY, TRAIN, HELD_OUT, samples).verdict != "flagged"
    found = memorization(KEY, TRAIN, HELD_OUT, samples, features=left_half)
    assert (found.verdict, found.copying, found.features) == ("flagged", pytest.approx(1), "left_half")


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match=r"`losses\[0\]` must have one value for each of the 600 rows"):
        memorization(KEY, TRAIN, HELD_OUT, NEW, losses=(torch.ones(300), torch.ones(600)))
    with pytest.raises(TypeError, match="a pair"):
        memorization(KEY, TRAIN, HELD_OUT, NEW, losses=torch.ones(900))
    with pytest.raises(ValueError, match="5 or more"):
        memorization(KEY, TRAIN, HELD_OUT[:2], NEW)
    with pytest.raises(ValueError, match="significance"):
        memorization(KEY, TRAIN, HELD_OUT, NEW, significance=5)


def test_the_figure_puts_a_copy_first_above_its_source():
    train, samples = fu.random.uniform(KEY, (2, 40, 1, 4, 4))
    train[:8], samples[0] = train[:8] / 1000, samples[0] / 1000  # blank images: near each other, but no copies
    samples[7] = train[21] * 0.99
    ax = fu.plot.nearest_images(train, samples, count=5, neighbors=2)
    sheet = torch.as_tensor(ax.images[0].get_array()[..., 0].data).float()
    assert sheet.shape == (3 * 5 - 1, 5 * 5 - 1)
    torch.testing.assert_close((sheet[:4, :4], sheet[5:9, :4]), (samples[7, 0], train[21, 0]))
    assert float(ax.get_xticklabels()[0].get_text()) < 0.05
    with pytest.raises(ValueError, match="must be images"):
        fu.plot.nearest_images(TRAIN, NEW)


@pytest.mark.slow
def test_false_alarms_with_unequal_sets_and_repeated_or_blurred_samples():
    """The limits are at chance, so only the tests of significance hold the rate down."""
    x, flagged, trials = fu.data.digits().x, 0, 600
    options = {"max_copying": 0, "max_auc": 0.5, "significance": 0.1}
    for i, key in enumerate(fu.random.split(KEY, trials)):
        split_key, test_key = fu.random.split(key)
        rows, size = x[fu.random.permutation(split_key, len(x))], (20, 60, 100)[i % 3]
        samples = (rows[120:220], rows[120:125].repeat(20, 1), rows[120:420].view(3, 100, 64).mean(0))[i // 3 % 3]
        train, held_out = rows[:size], rows[size:120]
        found = memorization(test_key, train, held_out, samples, losses=(train.sum(1), held_out.sum(1)), **options)
        flagged += found.verdict == "flagged"
    print(f"{flagged} of {trials} flagged")
    assert 0.04 < flagged / trials < 0.125  # at most 0.1, and two standard errors


@pytest.mark.slow
@pytest.mark.parametrize("rows", [50, 1200])
def test_a_diffusion_model_of_50_images_is_flagged_and_one_of_1200_passes(rows):
    order_key, fit_key, sample_key, loss_key, test_key = fu.random.split(KEY, 5)
    x, model = fu.data.digits().x, diffusion.mlp(64, [128, 128])
    x = x[fu.random.permutation(order_key, len(x))]
    train, held_out = x[:rows], x[1200:]
    algorithm = diffusion.algorithm(model, fu.optim.adam(1e-2))
    params = fu.fit(fit_key, algorithm, train, steps=1200, batch_size=50, progress=False).params
    losses = [diffusion.evaluate(model, params, loss_key, part)["loss"] for part in (train, held_out)]
    found = memorization(test_key, train, held_out, diffusion.sample(model, params, sample_key, 1000), losses=losses)
    print(rows, found)
    assert found.verdict == ("flagged" if rows == 50 else "passed")
    if rows == 50:  # each measure would do alone
        assert found.copying > 0.1
        assert min(found.distance_auc, found.loss_auc) > 0.7
        assert max(found.p_values.values()) < 0.003
