import itertools
import math

import matplotlib.pyplot as plt
import pandas as pd
import pytest
import torch

import fnunsup as fu
from fnunsup.models import som
from fnunsup.plot import embeddings
from tests.helpers import assert_close, blobs, normal

KEY = fu.random.key(0)
START = som.Params(normal(5, 3, 4, 2, dtype=torch.float64))
CELLS = torch.tensor(list(itertools.product(range(3), range(4)))).double()


def neighborhood(x, prototypes, radius):
    """h(c(x), j) for every row and unit, the long way."""
    winners = torch.cdist(x, prototypes).argmin(1)
    return (-torch.cdist(CELLS[winners], CELLS).square() / (2 * radius**2)).exp()


@pytest.mark.parametrize("rows", [30, 100_000], ids=["one block", "two blocks"])
def test_a_batch_step_is_the_weighted_mean(rows):
    x, units = normal(0, rows, 2, dtype=torch.float64), START.prototypes.flatten(0, 1)
    state, history = fu.unroll(KEY, som.algorithm((3, 4), radius=0.8, anneal=0), x, steps=1, params=START)
    h, distances = neighborhood(x, units, 0.8), torch.cdist(x, units)
    assert_close(state.params.prototypes.flatten(0, 1), h.T @ x / h.sum(0)[:, None], 1e-9, 1e-9)
    distortions = (h * distances.square()).sum(1) / h.sum(1)
    assert_close(som.distortion(START, x, 0.8), distortions)
    assert_close(history["distortion"][0], distortions.mean())
    assert_close(som.quantization_error(START, x), distances.amin(1))
    assert_close(history["quantization_error"][0], distances.amin(1).mean())


def test_an_online_step_is_kohonens_rule_with_a_shrinking_radius():
    x, algorithm = normal(0, 6, 2, dtype=torch.float64), som.algorithm((3, 4), radius=0.5, anneal=4, rate=0.3)
    state, units = algorithm.init(KEY, x, START), START.prototypes.flatten(0, 1)
    for row, radius in zip(x.split(1), [2, 2**0.5, 1, 0.5**0.5, 0.5, 0.5], strict=True):
        state, _ = algorithm.step(KEY, state, row)
        units = units + 0.3 * neighborhood(row, units, radius).T * (row - units)
    assert_close(state.params.prototypes.flatten(0, 1), units, 1e-6, 1e-6)


def test_a_large_minibatch_does_not_overshoot():
    x = torch.ones(100, 2)
    run = fu.fit(KEY, som.algorithm((3, 4), rate=0.5), x, steps=1, batch_size=100, params=START)
    assert_close(run.params.prototypes, torch.ones(3, 4, 2).double())


@pytest.mark.parametrize("padding", [0, 10], ids=["tall", "wide"])
def test_the_pca_start_spans_the_largest_axes(padding):
    half = torch.diag(torch.tensor([2.0, 1, 5]))
    x = torch.nn.functional.pad(torch.cat([half, -half]), (0, padding)) + 30000
    grid = som.pca_start(x, (3, 3)).prototypes[..., :3] - 30000
    assert_close(grid[2, 1], torch.tensor([0, 0, 5 / math.sqrt(3)]).double())
    assert_close(grid[1, 2], torch.tensor([2 / math.sqrt(3), 0, 0]).double())
    assert_close(som.pca_start(x, (2, 5)).prototypes, som.pca_start(x, (5, 2)).prototypes.transpose(0, 1))


def test_errors_and_u_matrix_by_hand():
    folded = som.Params(torch.tensor([[[0.0], [10], [1]], [[20], [13], [40]]]) + 30000)
    x = torch.tensor([[0.25], [11], [35], [18]]) + 30000
    assert som.assign(folded, x).tolist() == [0, 1, 5, 3]
    assert som.transform(folded, x).tolist() == [[0, 0], [0, 1], [1, 2], [1, 0]]
    assert som.quantization_error(folded, x).tolist() == [0.25, 1, 5, 2]
    assert som.topographic_error(folded, x).tolist() == [1, 0, 1, 0]
    assert_close(som.u_matrix(folded), torch.tensor([[15, 22 / 3, 24], [13.5, 37 / 3, 33]]).double())


@pytest.mark.parametrize("options", [{}, {"init": "random", "restarts": 3}, {"batch_size": 16}], ids=str)
def test_a_map_unfolds_over_a_square(options):
    x = fu.random.uniform(KEY, (600, 2))
    params = som.fit(KEY, x, (6, 6), **options)
    assert som.topographic_error(params, x).mean() < 0.01
    assert som.quantization_error(params, x).mean() < 1.3 * 0.3826 / 6  # that of a perfect lattice


@pytest.mark.parametrize(("init", "steps"), [("pca", 200), ("random", 200), ("pca", 3)])
@pytest.mark.filterwarnings("ignore:not converged")
def test_a_batch_fit_takes_the_steps_of_the_algorithm_and_stops_with_it(init, steps):
    x, method = blobs(300)[0] + 1e4, som.algorithm((3, 5), anneal=steps // 4, init=init)
    stop = fu.plateau("distortion", "min", tol=1e-3, relative=True, patience=3, after=steps // 4)
    run = fu.fit(fu.random.key(fu.random.split(KEY, 1)[0]), method, x, steps=steps, stop=stop, progress=False)
    assert_close(som.fit(KEY, x, (3, 5), init=init, steps=steps, tol=1e-3), run.params, rtol=0, atol=1e-8)


@pytest.mark.parametrize("features", [1, 2])
def test_a_line_of_data_uses_every_unit(features):
    x = torch.linspace(0, 1, 200)[:, None].expand(-1, features)
    assert len(som.assign(som.fit(KEY, x, (3, 3)), x).unique()) == 9


def test_units_that_no_row_reaches_stay_put():
    start = som.Params(torch.arange(60.0).reshape(1, 60, 1))
    run = fu.fit(KEY, som.algorithm((1, 60), radius=0.1, anneal=0), torch.zeros(3, 1), steps=1, params=start)
    assert_close(run.params.prototypes[0, 10:], start.prototypes[0, 10:].double())


def test_units_and_containers_do_not_matter():
    x = (blobs(60)[0] * 8 + 128).to(torch.uint8)
    wanted = som.fit(KEY, x.double(), (3, 3)).prototypes
    assert_close(som.fit(KEY, pd.DataFrame(x.numpy()), (3, 3)).prototypes, wanted)
    assert_close(som.fit(KEY, x.numpy() * 1e-20, (3, 3)).prototypes * 1e20, wanted)
    assert_close(som.fit(KEY, torch.ones(5, 2, dtype=torch.bool), (2, 2)).prototypes, torch.ones(2, 2, 2).double())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: som.fit(KEY, x, 9), "height, width"),
        (lambda x: som.fit(KEY, x, (1, 1)), "at least two"),
        (lambda x: som.fit(KEY, x, (2, 2), radius=0), "radius"),
        (lambda x: som.assign(START, x), "3 features"),
        (lambda x: fu.fit(KEY, som.algorithm((2, 2)), x, steps=1, batch_size=5), "give it a `rate`"),
        (lambda x: fu.fit(KEY, som.algorithm((2, 2)), x, steps=1, params=START), "`params` has shape"),
        (lambda x: embeddings.u_matrix(START, x[:, :2], ["a"]), "each of the 30 rows"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(blobs(30)[0])
    plt.close("all")


def test_the_plot_marks_each_unit_with_its_commonest_class():
    params = som.Params(torch.tensor([[[0.0], [10], [30]]]))
    ax = embeddings.u_matrix(params, torch.tensor([[0.0], [1], [2], [29]]), ["$a$", "$a$", "b", "b"])
    ax.figure.canvas.draw()
    assert ax.images[0].get_array().tolist() == [[10, 15, 20]]
    assert [dots.get_offsets().tolist() for dots in ax.collections] == [[[0, 0]], [[2, 0]]]
    assert [text.get_text() for text in ax.get_legend().texts] == [r"\$a\$", "b"]
    plt.close(ax.figure)


@pytest.mark.slow
def test_digits():
    x = fu.data.digits().x
    for options in {"radius": 0.5}, {}, {"radius": 1}, {"batch_size": 32}:
        params = som.fit(KEY, x, (10, 10), **options)
        errors = [float(error(params, x).mean()) for error in (som.quantization_error, som.topographic_error)]
        print(options, errors)
        assert errors[0] < 1.4 and errors[1] < 0.08
