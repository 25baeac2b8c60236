"""Per-example gradients of any loss, and what is made from them.

Gradient i is row i of the Jacobian of the batch's losses under one key.
"""

from fnunsup.per_example.clipping import clipped
from fnunsup.per_example.measures import NoiseScale, gradients, noise_scale, norms, self_influence

__all__ = ["NoiseScale", "clipped", "gradients", "noise_scale", "norms", "self_influence"]
