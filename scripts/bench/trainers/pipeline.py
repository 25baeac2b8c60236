"""`simclr` as it is used: five augmentations, and after each `EVERY` steps a held-out loss and a checkpoint.

The loop augments a whole batch at once, which is much faster than a transform of each image in a DataLoader.
"""

import itertools
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from trainers import minimise, simclr

METRIC = "loss"
EVERY, HELD_OUT = 50, 512  # steps, rows
CROP, ASPECT, JITTER, SIGMA, CUTOUT = 0.5, 4 / 3, 0.4, 1.0, 0.25


def algorithm(case, *, from_module=False):
    from fnunsup.data import augment as a

    five = a.crop_resize(CROP, aspect=ASPECT), a.flip(), a.color_jitter(JITTER, JITTER), a.blur(SIGMA), a.cutout(CUTOUT)
    return simclr.algorithm(case, from_module=from_module, augment=a.compose(*five))


def options(held_out, folder):
    return {"held_out": held_out, "every": EVERY, "checkpoint": folder, "save_every": EVERY}


def augmented(x):
    """The same distribution of views as `algorithm` makes."""
    rows, side = len(x), x.shape[2]

    def draw(low, high):
        return x.new_empty(rows, 1, 1, 1).uniform_(low, high)

    area = draw(1 - CROP, 1)
    ratio = (1 / area).clamp(max=ASPECT) ** draw(-1, 1)
    width, height, zero = (area * ratio).sqrt(), (area / ratio).sqrt(), torch.zeros_like(area)
    across, down = draw(-1, 1) * (1 - width), draw(-1, 1) * (1 - height)
    crops = torch.cat([draw(-1, 1).sign() * width, zero, across, zero, height, down], 1).view(rows, 2, 3)
    x = F.grid_sample(x, F.affine_grid(crops, x.shape, False), padding_mode="border", align_corners=False)
    x = (x * draw(1 - JITTER, 1 + JITTER)).clamp(0, 1)
    x = torch.lerp(x.mean((2, 3), keepdim=True), x, draw(1 - JITTER, 1 + JITTER)).clamp(0, 1)
    places = torch.arange(side, device=x.device)
    blur = (-0.5 * ((places[:, None] - places) / draw(0, SIGMA).clamp(min=0.01)).square()).softmax(-1)
    x = blur @ x @ blur.mT
    length = round(CUTOUT * side)
    offsets = places - torch.randint(side - length + 1, (2, rows, 1, 1, 1), device=x.device)
    inside = (offsets >= 0) & (offsets < length)
    return x.masked_fill(inside[0].mT & inside[1], 0)


def modules(case, adam, held_out=None, folder=None):
    net = nn.Sequential(*simclr.encoder_and_head(case))
    optimizer, counter, history = adam(net.parameters()), itertools.count(1), []

    def step(batch):
        loss = minimise(optimizer, simclr.contrastive_loss(net, augmented, batch))
        if next(counter) % EVERY == 0:
            with torch.no_grad():
                losses = [simclr.contrastive_loss(net.eval(), augmented, rows) for rows in held_out.split(case.batch)]
            history.append(torch.stack(losses).mean())
            torch.save((net.train().state_dict(), optimizer.state_dict(), history), Path(folder, "checkpoint.pt"))
        return loss

    return step
