import torch

from fnunsup.models import factor_analysis, gmm
from tests.helpers import blobs, normal
from tests.laws.case import Case

x = blobs(90, spread=2.0)[0]
gappy = factor_analysis.masked(x.masked_fill(normal(1, *x.shape) > 1, torch.nan))
LIKELIHOOD = "log_likelihood"

CASES = [
    Case("gmm", lambda: gmm.algorithm(2), x, rises=LIKELIHOOD, offset_free=LIKELIHOOD, compile=True),
    Case("gmm-missing", lambda: gmm.algorithm(2), gappy, rises=LIKELIHOOD),
    Case(
        "gmm-stepwise",
        lambda rate: gmm.algorithm(2, covariance="diagonal", prior=gmm.Prior(), rate=rate),
        x,
        {"rate": [0.2, 0.6]},
        batch_size=45,
        offset_free=LIKELIHOOD,
    ),
    Case(
        "gmm-variational",
        lambda concentration: gmm.algorithm(4, prior=gmm.Prior(concentration), variational=True, expand=True),
        x,
        {"concentration": [0.125, 1.0]},
        rises="bound",
        offset_free="bound",
    ),
]
