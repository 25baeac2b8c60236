"""The VAE in JAX with optax, as jit(vmap(scan)). Run as a script, it trains and evaluates what `make demo` does."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax


def init(key, features, hidden, latent):
    def layer(key, inputs, outputs):
        draw = partial(jax.random.uniform, minval=-(inputs**-0.5), maxval=inputs**-0.5)
        weight_key, bias_key = jax.random.split(key)
        return draw(weight_key, (inputs, outputs)), draw(bias_key, (outputs,))

    sizes = [(features, hidden), (hidden, 2 * latent), (latent, hidden), (hidden, features)]
    return [layer(k, *size) for k, size in zip(jax.random.split(key, 4), sizes, strict=True)]


def loss(params, key, batch, beta):
    def mlp(first, second, x):
        return jax.nn.relu(x @ first[0] + first[1]) @ second[0] + second[1]

    mean, log_variance = jnp.split(mlp(*params[:2], batch), 2, axis=1)
    logits = mlp(*params[2:], mean + jnp.exp(0.5 * log_variance) * jax.random.normal(key, mean.shape))
    kl = 0.5 * (mean**2 + jnp.exp(log_variance) - 1 - log_variance).sum()
    return ((jax.nn.softplus(logits) - batch * logits).sum() + beta * kl) / len(batch)


def train(key, beta, rate, data, *, hidden, latent, batch_size, steps, held_out=None):
    """The params and the loss at each step; or with `held_out`, its loss after each hundred."""
    init_key, order_key, noise_key = jax.random.split(key, 3)
    optimizer, per_epoch = optax.adam(rate), len(data) // batch_size
    params = init(init_key, data.shape[1], hidden, latent)

    def step(carry, count):
        params, moments, order = carry
        order = jax.lax.cond(
            count % per_epoch == 0,
            lambda: jax.random.permutation(jax.random.fold_in(order_key, count), len(data)),
            lambda: order,
        )
        batch = data[jax.lax.dynamic_slice_in_dim(order, count % per_epoch * batch_size, batch_size)]
        value, grads = jax.value_and_grad(loss)(params, jax.random.fold_in(noise_key, count), batch, beta)
        updates, moments = optimizer.update(grads, moments)
        return (optax.apply_updates(params, updates), moments, order), value

    def hundred(carry, counts):
        carry, _ = jax.lax.scan(step, carry, counts)
        return carry, loss(carry[0], noise_key, held_out, 1)

    start, counts = (params, optimizer.init(params), jnp.arange(len(data))), jnp.arange(steps)
    if held_out is None:
        return jax.lax.scan(step, start, counts)
    return jax.lax.scan(hundred, start, counts.reshape(-1, 100))


def contender(case, x, rate):
    def one(key, data, steps):
        return train(key, 1, rate, data, hidden=case.hidden, latent=case.latent, batch_size=case.batch, steps=steps)

    program, data = jax.jit(jax.vmap(one, in_axes=(0, None, None)), static_argnums=2), jnp.asarray(x)
    return lambda steps: np.asarray(program(jax.random.split(jax.random.key(0), case.seeds), data, steps)[1])


if __name__ == "__main__":
    from sklearn.datasets import load_digits

    x = jnp.asarray(load_digits().data / 16, jnp.float32)
    betas, rates, seeds = (a.ravel() for a in np.meshgrid([0.25, 1, 4], [1e-3, 3e-3], range(16), indexing="ij"))
    one = partial(train, data=x[:1500], held_out=x[1500:], hidden=128, latent=8, batch_size=64, steps=2000)
    _, losses = jax.jit(jax.vmap(one))(jax.vmap(jax.random.key)(seeds), betas, rates)
    print(-np.asarray(losses[:, -1]).reshape(3, 2, 16).mean(2))
