"""Train and evaluate in JAX what `make demo` does."""

import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits

sys.path.insert(0, str(Path(__file__).parents[1]))

from trainers import Case
from trainers.in_jax import start, step, vae_loss

x = jnp.asarray(load_digits().data / 16, jnp.float32)
case = Case("vae", features=64, hidden=128, latent=8, batch=64, seeds=16, steps=2000)


def one(seed, beta, rate):
    keys = jax.random.split(jax.random.key(seed), 3)

    def hundred(carry, counts):
        carry, _ = jax.lax.scan(partial(step, case, keys[1:], x[:1500], rate=rate, beta=beta), carry, counts)
        return carry, vae_loss(carry[0], keys[2], x[1500:])

    return jax.lax.scan(hundred, start(keys[0], case, 1500), jnp.arange(case.steps).reshape(-1, 100))[1]


betas, rates, seeds = (a.ravel() for a in np.meshgrid([0.25, 1, 4], [1e-3, 3e-3], range(case.seeds), indexing="ij"))
losses = jax.jit(jax.vmap(one))(seeds, betas, rates)
print(-np.asarray(losses[:, -1]).reshape(3, 2, case.seeds).mean(2))
