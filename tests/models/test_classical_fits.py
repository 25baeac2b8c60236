"""What the `fit` of every iterative classical method has in common."""

import inspect
import warnings

import pytest
import torch

import fnunsup as fu
from fnunsup import models as m
from tests.helpers import normal

KEY = fu.random.key(0)
X = (normal(0, 40, 2) @ normal(1, 2, 6) + normal(2, 40, 6)).abs()
# The data, and the arguments between it and the options.
CALLS = {
    m.boltzmann: ((X > 1).float(), 1),
    m.fabia: (X, 2),
    m.factor_analysis: (X, 1),
    m.gmm: (X, 2),
    m.hmm: (X[:, :1], 2),
    m.ica: (X,),
    m.kmeans: (X, 5),
    m.likelihood: (X, lambda mean, x: -(x - mean).square().sum(1), lambda key, x: x[0]),
    m.mds: (fu.metrics.pairwise_distances(X),),
    m.nmf: (X, 2),
    m.projection_pursuit: (X,),
    m.som: (X, (2, 2)),
    m.tsne: (X,),
}
each_method = pytest.mark.parametrize("method", CALLS, ids=lambda method: method.__name__.split(".")[-1])


def brief_fit(method, x):
    return method.fit(KEY, x, *CALLS[method][1:], restarts=2, steps=1)


@each_method
def test_too_few_steps_warn_the_caller_and_the_params_hold_no_graph_of_the_data(method):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        params = brief_fit(method, CALLS[method][0].clone().requires_grad_())
    ours = [(w.category, w.filename) for w in caught if issubclass(w.category, UserWarning)]
    assert ours == [(m.ConvergenceWarning, __file__)]
    assert not any(leaf.requires_grad for leaf in fu.tree.leaves(params))


@pytest.mark.filterwarnings("ignore:not converged")
@pytest.mark.parametrize("method", [m.fabia, m.factor_analysis, m.gmm, m.ica, m.projection_pursuit])
def test_float64_params_answer_in_the_dtype_of_the_rows(method):
    params = brief_fit(method, X)
    functions = [getattr(method, name) for name in ("transform", "log_prob") if hasattr(method, name)]
    assert {leaf.dtype for leaf in fu.tree.leaves(params)} == {torch.float64}
    for x in X, X.double():
        assert {fn(params, x).dtype for fn in functions} == {x.dtype}


@each_method
def test_under_vmap_the_error_names_the_alternative(method):
    with pytest.raises(ValueError, match=r"cannot run under vmap.*fu\.sweep"):
        torch.func.vmap(lambda x: brief_fit(method, x))(torch.stack([CALLS[method][0]] * 2))


@each_method
def test_an_option_of_both_fit_and_algorithm_has_one_default(method):
    fit, algorithm = (inspect.signature(fn).parameters for fn in (method.fit, method.algorithm))
    shared = [name for name in fit.keys() & algorithm.keys() if fit[name].kind is inspect.Parameter.KEYWORD_ONLY]
    assert [fit[name].default for name in shared] == [algorithm[name].default for name in shared]
    assert [name for name in fit if name in ("key", "restarts", "steps", "tol")][:3] == ["key", "restarts", "steps"]
