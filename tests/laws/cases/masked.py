import fnunsup as fu
from fnunsup import nn
from fnunsup.models import mae, masked_tokens, rotation
from tests.helpers import normal
from tests.laws.case import Case

tokens = fu.random.randint(fu.random.key(0), (24, 10), 0, 5)
images = normal(0, 24, 1, 4, 6).sigmoid()


def text(rate):
    return masked_tokens.algorithm(masked_tokens.cnn(5, 6, [1], pad=0), fu.optim.adam(1e-2), rate=rate)


def patches(lr):
    return mae.algorithm(mae.vit((1, 4, 6), 2, 8, 1, 2, decoder_width=4), fu.optim.sgd(lr), rate=0.5)


def turns(lr):
    model = rotation.with_head(nn.cnn([1, 3], norm="batch", activation=nn.tanh), 3)
    return rotation.algorithm(model, fu.optim.adam(lr))


CASES = [
    Case("masked-tokens", text, tokens, {"rate": [0.15, 0.5]}, batch_size=8),
    Case("mae", patches, images, {"lr": [0.03]}, batch_size=8),
    Case("rotation", turns, images[..., :4], {"lr": [0.01]}, batch_size=8),
]
