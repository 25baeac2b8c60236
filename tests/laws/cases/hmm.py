from fnunsup.models import hmm
from tests.helpers import blobs
from tests.laws.case import Case

x = blobs(60, features=2, spread=2.0)[0]
LIKELIHOOD = "log_likelihood"

CASES = [
    Case("hmm", lambda: hmm.algorithm(2), hmm.pack(x.split([33, 1, 26])), rises=LIKELIHOOD, offset_free=LIKELIHOOD),
    Case(
        "hmm-stepwise",
        lambda rate: hmm.algorithm(2, emission="categorical", rate=rate),
        (x[:, 0].argsort() % 3).view(12, 5, 1),
        {"rate": [0.25, 0.5]},
        batch_size=6,
    ),
]
