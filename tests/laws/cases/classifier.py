import fnunsup as fu
from fnunsup.models import classifier
from tests.helpers import blobs
from tests.laws.case import Case

x, y = blobs(48, 5, 4)
data = x, y.clamp(max=2)
encoder = fu.nn.sequential(fu.nn.linear(5, 6, bias=False), fu.nn.batch_norm(6), fu.nn.tanh, fu.nn.dropout(0.2))
model = classifier.with_head(encoder, 6, 3)


def noisy(key, x):
    return x + 0.1 * fu.random.normal(key, x.shape)


def tuned(rate, weight):
    return classifier.algorithm(
        model, fu.optim.adam(1e-2), class_weights=[1, weight, 1], encoder_rate=rate, augment=noisy
    )


def frozen():
    return classifier.algorithm(model, fu.optim.sgd(0.1), class_weights="balanced", frozen=True)


CASES = [
    Case("classifier", tuned, data, {"rate": [0.1], "weight": [1, 3]}, batch_size=16),
    Case("classifier-frozen", frozen, data, batch_size=16),
]
