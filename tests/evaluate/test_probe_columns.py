"""Tables that reach a probe by a detour are matched by their columns too."""

from functools import partial

import pandas as pd
import pytest

import fnunsup as fu
from fnunsup.evaluate import fine_tune, label_curve, linear_probe, sensitive_probe
from fnunsup.models import autoencoder
from tests.helpers import assert_equal, normal

KEY = fu.random.key(0)
TABLE = pd.DataFrame(normal(0, 120, 4).numpy() * [1, 3, 9, 27], columns=list("dcba"), dtype="float32")
OTHER_ORDER, Y = TABLE[list("abcd")], (TABLE.d > 0).to_numpy()


@pytest.mark.parametrize("judge", [partial(label_curve, counts=[50]), partial(sensitive_probe, permutations=9)])
def test_the_validation_rows_of_a_given_probe(judge):
    probes = (partial(linear_probe, validation=(table, Y)) for table in (TABLE, OTHER_ORDER))
    pd.testing.assert_frame_equal(*(judge(KEY, (TABLE, Y), (TABLE, Y), probe=probe) for probe in probes))


def test_fine_tuning_follows_the_columns_of_the_pretraining():
    model = autoencoder.mlp(4, [8], 3)
    params = fu.fit(KEY, autoencoder.algorithm(model, fu.optim.adam()), TABLE, steps=2, progress=False).params

    def tuned(table, params):
        return fine_tune(KEY, (table, Y), (table, Y), encoder=model.encoder, params=params, steps=3)

    assert_equal(
        tuned(OTHER_ORDER, params).probabilities(OTHER_ORDER), tuned(TABLE, params.encoder).probabilities(TABLE)
    )
