import torch

import fnunsup as fu
from fnunsup import nn
from fnunsup.models import clip
from tests.helpers import blobs, normal
from tests.laws.case import Case

x, y = blobs(32, 4)
TEXT = {"tokens": fu.random.randint(fu.random.key(0), (32, 3), 0, 5), "mask": torch.arange(3) <= y[:, None]}
WORDS, SGD = nn.embedding(5, 3), fu.optim.sgd(0.01)
BAG = nn.Net(WORDS.init, lambda p, text, key=None: (WORDS.apply(p, text["tokens"]) * text["mask"][..., None]).sum(1))


def softmax(start, least):
    return clip.algorithm(clip.Model(nn.linear(4, 3), BAG, temperature=start), SGD, min_temperature=least)


def sigmoid(bias):
    model = clip.Model(nn.linear(2, 3), nn.linear(4, 3), "sigmoid", 0.5, bias)
    return clip.algorithm(model, SGD, augment=(None, fu.data.augment.jitter(0.1)))


CASES = [
    Case("clip", softmax, (x, TEXT), {"start": [0.5], "least": [0.01, 0.6]}, batch_size=16),
    Case("siglip", sigmoid, (normal(0, 32, 2), x, torch.arange(32) // 2), {"bias": [-3.0]}, batch_size=16),
]
