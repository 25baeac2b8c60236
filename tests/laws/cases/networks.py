import torch

import fnunsup as fu
from fnunsup import nn
from tests.helpers import normal
from tests.laws.case import Case

images = normal(0, 24, 1, 4, 4)


def shrinking(net):
    """Pull the outputs towards one. SGD, since Adam would amplify the rounding in a bias that a norm cancels."""

    def loss(params, key, x):
        y, params = nn.forward(net, params, x, key)
        return (y - 1).flatten(1).square().mean(1), {}, params

    def evaluate(params, key, x):
        return {"size": net.apply(params, x).flatten(1).square().mean(1)}

    return lambda lr: fu.descend(loss, lambda key, x: net.init(key), fu.optim.sgd(lr), evaluate=evaluate)


def build():
    return torch.nn.Sequential(
        torch.nn.Conv2d(1, 3, 3),
        torch.nn.BatchNorm2d(3),
        torch.nn.Dropout2d(0.2),
        torch.nn.Flatten(2),
        torch.nn.TransformerEncoderLayer(4, 2, 8, activation="gelu", batch_first=True),
    )


layers = nn.sequential(nn.cnn([1, 2], stride=1, norm="batch", pool=None), nn.vit((2, 4, 4), 2, 4, 1, 2))


class Sampling(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = torch.nn.LSTM(4, 3, batch_first=True), torch.nn.GRU(3, 2, batch_first=True)

    def forward(self, x):
        h = self.gru(self.lstm(x[:, 0])[0])[0]
        return torch.distributions.Normal(h, h.exp()).rsample() if self.training else h


sampling, dense = nn.from_module(Sampling), nn.sequential(nn.flatten, nn.linear(16, 4), nn.batch_norm(4), nn.tanh)
base = dense.init(fu.random.key(0))


def adapted(scale):
    return shrinking(nn.lora(dense, rank=2, scale=scale, base=base))(0.05)


CASES = [
    Case("lora", adapted, images, {"scale": [2.0]}, batch_size=8),
    Case("recurrent", shrinking(sampling), images, {"lr": [0.05]}, batch_size=8),
    Case("layers", shrinking(layers), images, {"lr": [0.05]}, batch_size=8),
    Case("from_module", lambda lr: shrinking(nn.from_module(build))(lr), images, {"lr": [0.05]}, batch_size=8),
]
