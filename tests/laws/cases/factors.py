from fnunsup import random
from fnunsup.models import factor_analysis, ica, projection_pursuit
from tests.helpers import normal
from tests.laws.case import Case

mixed = random.uniform(random.key(0), (90, 3)) @ normal(1, 3, 3)
scores = normal(2, 60, 2) @ normal(3, 2, 6) + normal(4, 60, 6)
gappy = factor_analysis.masked(scores.masked_fill(normal(5, 60, 6) > 1, float("nan")))
LIKELIHOOD = "log_likelihood"

CASES = [
    Case("fastica", lambda: ica.algorithm(3), mixed, offset_free="travel"),
    Case("infomax", lambda: ica.algorithm(3, method="infomax"), mixed, offset_free="travel"),
    Case("projection-pursuit", lambda: projection_pursuit.algorithm(2), mixed, rises="index", offset_free="index"),
    Case("factor-analysis", lambda: factor_analysis.algorithm(2), scores, rises=LIKELIHOOD, offset_free=LIKELIHOOD),
    Case(
        "factor-analysis-missing",
        lambda floor: factor_analysis.algorithm(2, floor=floor),
        gappy,
        {"floor": [1e-6, 0.1]},
        rises=LIKELIHOOD,
        offset_free=LIKELIHOOD,
    ),
]
