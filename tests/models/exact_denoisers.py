"""A mixture of Gaussians, whose ideal denoiser, velocity and distribution functions are known in closed form."""

from typing import NamedTuple

import torch


class Mixture(NamedTuple):
    weights: torch.Tensor
    means: torch.Tensor
    deviations: torch.Tensor

    def expected(self, x, a, s):
        """E[x0 | x] and E[noise | x] for x = a·x0 + s·noise, with an `a` and `s` for each row."""
        a, s = a[:, None, None], s[:, None, None]
        variances = (a * self.deviations[:, None]) ** 2 + s**2
        scores = (x[:, None] - a * self.means) / variances
        shares = (self.weights.log() - (scores**2 * variances + variances.log()).sum(2) / 2).softmax(1)[..., None]
        return (shares * (self.means + a * self.deviations[:, None] ** 2 * scores)).sum(1), (shares * s * scores).sum(1)

    def denoiser(self, schedule, target):
        def denoise(x, t):
            a, s = schedule[t].sqrt(), (1 - schedule[t]).sqrt()
            x0, eps = self.expected(x, a, s)
            return {"x0": x0, "eps": eps, "v": a[:, None] * eps - s[:, None] * x0}[target].to(x.dtype)

        return denoise

    def velocity(self, x, t):
        x0, eps = self.expected(x, 1 - t, t)
        return (eps - x0).to(x.dtype)

    def cdf(self, x, direction, alpha_bar=1.0):
        """Of the noisy mixture, projected on a unit vector."""
        spread = (alpha_bar * self.deviations**2 + 1 - alpha_bar) ** 0.5
        standard = ((x.double() @ direction)[:, None] - alpha_bar**0.5 * self.means @ direction) / spread
        return torch.special.ndtr(standard) @ self.weights

    def distance(self, x):
        """The greatest Kolmogorov-Smirnov distance to samples, along both axes and both diagonals."""
        angles, ranks = torch.arange(4).double() * torch.pi / 4, (torch.arange(len(x)) + 0.5) / len(x)
        directions = torch.stack([angles.cos(), angles.sin()], 1)
        return max(float((self.cdf(x, direction).sort().values - ranks).abs().max()) for direction in directions)


def _mixture(*values):
    return Mixture(*(torch.tensor(value, dtype=torch.float64) for value in values))


PLANE = _mixture([0.5, 0.3, 0.2], [[-1, -0.5], [1.5, 0], [0, 1.5]], [0.2, 0.4, 0.3])
LINE = _mixture([0.6, 0.4], [[-1], [1]], [0.4, 0.6])
