"""The encoder, views and optimizer with which several scripts learn features of Fashion-MNIST without labels."""

import fnunsup as fu
from fnunsup import nn
from fnunsup.data import augment

METHODS = ["simclr", "moco", "byol", "vicreg", "barlow_twins"]
LR, CROP = 0.009, 0.62  # the winners of `contrastive.py --search`


def block(inputs, outputs, kernel, padding):
    convolution = nn.conv2d(inputs, outputs, kernel, stride=2, padding=padding, bias=False)
    return nn.sequential(convolution, nn.batch_norm(outputs), nn.relu)


def model_of(method, channels=128):
    """The features are `channels` at 3 × 3 places. The garments are centred, so their layout is worth keeping."""
    encoder = nn.sequential(block(1, 32, 5, 2), block(32, 64, 3, 1), block(64, channels, 3, 0), nn.flatten)
    return getattr(fu.models, method).with_head(encoder, 9 * channels, width=64)


def views(crop=CROP):
    return augment.compose(augment.crop_resize(crop), augment.flip(), augment.color_jitter())


def pretraining(method, steps, lr=LR, crop=CROP, channels=128):
    schedule = fu.optim.warmup_cosine(lr, steps // 20, steps)
    optimizer = fu.optim.muon(schedule, momentum=0.9, ns_steps=3, adjust_lr="match_rms_adamw")
    return getattr(fu.models, method).algorithm(model_of(method, channels), optimizer, views(crop))


def encode(params, x, channels=128):
    """All five methods keep the encoder's params in one place."""
    return fu.models.simclr.encode(model_of("simclr", channels), params, x)
