"""Random changes to a batch, as functions `fn(key, x) -> x`.

Each row gets its own draw. Every strength may be a `grid` tensor, and a strength of 0 changes nothing.
Images are [n, channels, height, width], signals [n, channels, time] and tables [n, features].

>>> from fnunsup import random
>>> view = compose(crop_resize(0.5), flip(), sometimes(0.8, color_jitter()))
>>> view(random.key(0), random.uniform(random.key(1), (5, 3, 8, 8))).shape
torch.Size([5, 3, 8, 8])
"""

from fnunsup.data.augment._batch import Augmentation
from fnunsup.data.augment.color import color_jitter, grayscale
from fnunsup.data.augment.combining import compose, sometimes
from fnunsup.data.augment.noise import jitter, mask, scale
from fnunsup.data.augment.spatial import blur, crop_resize, cutout, flip

__all__ = [
    "Augmentation",
    "blur",
    "color_jitter",
    "compose",
    "crop_resize",
    "cutout",
    "flip",
    "grayscale",
    "jitter",
    "mask",
    "scale",
    "sometimes",
]
