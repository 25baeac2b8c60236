"""Every public function of rows takes sparse matrices and NaN, or refuses them by the name of its argument.

A function is found by the names of its arguments, and is called with the `usual` value for each name.
"""

import inspect
import re
from fnmatch import fnmatch

import numpy as np
import pytest
import torch
from scipy import sparse

import fnunsup as fu
from fnunsup import models
from tests import test_columns as tables
from tests.helpers import normal

pytestmark = pytest.mark.filterwarnings("ignore::fnunsup.models.ConvergenceWarning", "ignore:Sparse CSR tensor")

X, Y = torch.tensor(tables.A.to_numpy()), tables.Y
CODES, IMAGES, SQUARE = X[:, :2], normal(0, 24, 1, 4, 4), torch.cdist(X[:4], X[:4])
NETS = tables.NETS | {
    "mae": models.mae.vit((1, 4, 4), 2, 4, 1, 1),
    "rotation": models.rotation.with_head(fu.nn.sequential(fu.nn.flatten, fu.nn.linear(16, 3)), 3),
    "max_entropy": tables.ENTROPY,
}
# The names of arguments that hold rows, each with a valid value.
ROWS = {
    **dict.fromkeys(["x", "y", "z1", "z2", "data", "held_out", "real", "samples", "train", "queries"], X),
    **dict.fromkeys(["start", "end", "centers", "points", "components", "reference"], X),
    **dict.fromkeys(["z", "embedding"], CODES),
    **dict.fromkeys(["distances", "new", "unmixing", "mixing"], SQUARE),
    **dict.fromkeys(["test", "validation"], (X, Y)),
    **{name: [X, X] for name in ("chunks", "dictionaries", "embeddings")},
    **dict.fromkeys(["states", "tokens"], (X > 1).long()),
    "coordinates": SQUARE[:, :2],
    "log_likelihoods": CODES,
}
OTHERS = {
    "key": tables.KEY,
    **dict.fromkeys(["k", "n", "steps", "length", "neighbors", "seeds", "hidden"], 2),
    **dict.fromkeys(["eps", "std", "threshold"], 1.0),
    **dict.fromkeys(["fn", "features", "reconstruct", "denoise", "velocity"], torch.clone),
    **dict.fromkeys(["ks", "counts"], (2, 3)),
    "labels": Y,
    "shape": (2, 2),
    "by": "position",
    "algorithm": models.gmm.algorithm(2),
    "make": lambda: models.gmm.algorithm(2),
    "encoder": tables.PLAIN.encoder,
    "predict": lambda x: Y,
    "corruptions": {},
    "log_density": lambda mean, x: -(x - mean).square().sum(1),
    "init": torch.zeros(4),
    "initial": torch.ones(2) / 2,
    "transitions": torch.eye(2),
    "visible": torch.ones(24, 4, dtype=torch.bool),
    "schedule": models.noise_schedules.linear(),
}
# Whose params a function takes, where they are not those of its own module.
PARAMS = {
    "anomaly.mixture": "gmm",
    "plot.u_matrix": "som",
    "plot.biclusters": "spectral_biclustering",
    **dict.fromkeys(["anomaly.q_residual", "anomaly.t_squared", "plot.biplot", "plot.scree"], "pca"),
}

NOT_ROWS = {
    "it runs within a step, on tensors that the loop has checked": ["models.*.loss *", "models.projection_pursuit.* y"],
    "it applies a net to tensors that `score` has checked": ["anomaly.outliers.dte.expected_bin z"],
    "it is a number or a text": ["models.noise_schedules.*", "evaluate.model_card *"],
}
TAKE_SPARSE = [
    *(f"models.{method}.* x" for method in ("kmeans", "nmf", "pca")),
    *(f"models.{method}.transform x" for method in ("ica", "projection_pursuit", "random_projection")),
    "plot.biplot x",
    "plot.scree x",
]
NOT_TO_IMPUTE = {
    "NaN is a missing value": [
        "models.gmm.* x",
        "models.factor_analysis.* x",
        "data.standardize.*",
        "data.audit *",
        "plot.images x",
    ],
    "NaN is the result of a model that failed": [
        "models.diffusion.restore z",
        "models.samplers.*",
        "metrics.mode_coverage samples",
    ],
    "they are no measurements": ["models.markov.*", "anomaly.drift *", "metrics.align_labels *"],
}


def walk():
    yield from {"fit": fu.fit, "sweep": fu.sweep, "unroll": fu.unroll}.items()
    for part in "models", "metrics", "evaluate", "data", "anomaly", "plot", "stats":
        yield from tables.public_functions(getattr(fu, part), part)


def among(case, *lists):
    return any(fnmatch(case, pattern) for patterns in lists for pattern in patterns)


FUNCTIONS = dict(walk())
CASES = [
    f"{name} {argument}"
    for name, fn in FUNCTIONS.items()
    for argument, own in inspect.signature(fn).parameters.items()
    if argument in ROWS and re.search(r"\bAny\b|Tensor|DataFrame", str(own.annotation))
    if not among(f"{name} {argument}", *NOT_ROWS.values())
]


def params_of(name):
    owner = PARAMS.get(name) or name.split(".")[-2]
    if owner in ("mae", "rotation"):
        return getattr(models, owner).init(NETS[owner], tables.KEY)
    if name in PARAMS or (name.startswith("models.") and owner != "tsne"):
        return tables.fitted(owner)
    if owner == "tsne":
        return models.tsne.Params(CODES)
    if owner == "stats":
        return torch.zeros(4)
    fit = name.rsplit(".", 1)[0] + ".fit"
    return FUNCTIONS[fit](**usual(fit))


def usual(name, also=None):
    """A value for each argument of a function that has no default, and for `also`."""
    owner, parameters = name.split(".")[-2:][0], inspect.signature(FUNCTIONS[name]).parameters
    values = ROWS | OTHERS | {"model": NETS.get(owner)}
    if owner in tables.BINARY or owner == "max_entropy":
        values |= {"x": ROWS["tokens"], "data": ROWS["tokens"]}
    if owner == "masked_tokens":
        values["hidden"] = X > 1
    if owner == "hmm":
        values["states"] = 2
    if owner in ("mae", "rotation") or "images" in name:
        values |= dict.fromkeys(["x", "data", "train", "samples"], IMAGES)
    if owner == "clip":
        values["data"] = X, X
    if "test" in parameters or name == "evaluate.utility":
        values |= dict.fromkeys(["train", "real", "samples"], (X, Y))
    if name == "metrics.membership_auc" or name == "anomaly.drift":
        values |= dict.fromkeys(["train", "held_out", "reference", "recent"], X[:, 0])
    named = [own for own in parameters.values() if own.kind not in (own.VAR_KEYWORD, own.VAR_POSITIONAL)]
    wanted = [own.name for own in named if own.default is own.empty or own.name in (also, "seeds")]
    wanted += ["steps"] * (name == "sweep" or getattr(parameters.get("steps"), "default", None) is not None)
    fitted = {"params": name, "found": name, "pretrained": "models.autoencoder.fit"}
    return {own: params_of(fitted[own]) if own in fitted else values[own] for own in wanted}


def call_with(spoil, case):
    """Of a pair or a list, only the first array is spoilt."""
    name, argument = case.split()
    given = usual(name, argument)
    value = given[argument]
    given[argument] = spoil(value) if isinstance(value, torch.Tensor) else type(value)([spoil(value[0]), *value[1:]])
    return FUNCTIONS[name](**given)


def naming(case, rest):
    """A method's `evaluate` calls its rows what `fu.fit` does, and so does the start of its algorithm."""
    name, argument = case.split()
    in_loop = "|held_out" if name.endswith(".evaluate") else "|data" if name.endswith(".plus_plus") else ""
    return rf"`({argument}{in_loop})([/\[][^`]*)?`.*{rest}"


FORMS = {
    "SciPy's matrix": lambda x: sparse.csr_matrix(x.reshape(len(x), -1).numpy()),
    "SciPy's array": lambda x: sparse.coo_array(x.reshape(len(x), -1).numpy()),
    "torch's COO": torch.Tensor.to_sparse,
    "torch's CSR": lambda x: x.reshape(len(x), -1).to_sparse_csr(),
}


@pytest.mark.parametrize("case", [case for case in CASES if not among(case, TAKE_SPARSE)])
def test_sparse_rows_are_refused_by_name(case):
    for form in FORMS.values():
        with pytest.raises(TypeError, match=naming(case, "sparse")):
            call_with(form, case)


@pytest.mark.parametrize("case", [case for case in CASES if among(case, TAKE_SPARSE)])
def test_sparse_rows_are_taken(case):
    for form in FORMS.values():
        assert call_with(form, case) is not None


def with_nan(x):
    x = x.float().clone()
    x[(1,) + (0,) * (x.ndim - 1)] = np.nan
    return x


@pytest.mark.parametrize("case", [case for case in CASES if not among(case, *NOT_TO_IMPUTE.values())])
def test_nan_is_refused_by_name_with_what_can_impute_it(case):
    with pytest.raises(ValueError, match=naming(case, r"NaN.*`gmm\.impute`")):
        call_with(with_nan, case)
