"""The models in JAX, with images as NHWC, and Adam under jit(vmap(scan)).

A model is a pair of functions: `init(key, case)` gives the params, and `loss(params, key, batch)` a number.
"""

import math
from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import gelu, log_softmax, relu, silu, softmax

from trainers import BETAS, DEPTH, EMBEDDING, HIDDEN_PIXELS, LEVELS, RATE, STEP_BY_STEP, TEMPERATURE, TIMES


def layers(key, *shapes):
    """A weight of each shape, whose last axis is the outputs, and its bias. They start as torch's do."""

    def layer(key, shape):
        bound = math.prod(shape[:-1]) ** -0.5
        draw = partial(jax.random.uniform, minval=-bound, maxval=bound)
        weight_key, bias_key = jax.random.split(key)
        return draw(weight_key, shape), draw(bias_key, shape[-1:])

    return [layer(k, shape) for k, shape in zip(jax.random.split(key, len(shapes)), shapes, strict=True)]


def affine(width):
    return jnp.ones(width), jnp.zeros(width)


def dense(layer, x):
    """On a CPU, XLA multiplies a matrix faster than a stack of them."""
    return (x.reshape(-1, x.shape[-1]) @ layer[0] + layer[1]).reshape(*x.shape[:-1], -1)


def causal_attention(q, k, v):
    """On a CPU this beats `jax.nn.dot_product_attention`."""
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    scores = jnp.where(jnp.tri(q.shape[2], dtype=bool), q * q.shape[3] ** -0.5 @ k.mT, -jnp.inf)
    return (softmax(scores) @ v).swapaxes(1, 2)


def mlp(first, second, x, activation=relu):
    return dense(second, activation(dense(first, x)))


def conv(weight, x, stride=1):
    padding = [(len(weight) // 2,) * 2] * 2
    return jax.lax.conv_general_dilated(x, weight, (stride,) * 2, padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def conv_by_patches(weight, x, stride):
    """On a CPU this beats XLA's own convolution for SimCLR's few channels."""
    size, (_, height, width, _) = len(weight), x.shape
    x = jnp.pad(x, [(0, 0), *[(size // 2,) * 2] * 2, (0, 0)])
    patches = [x[:, i : i + height : stride, j : j + width : stride] for i, j in np.ndindex(size, size)]
    return jnp.concatenate(patches, 3) @ weight.reshape(-1, weight.shape[3])


def standardized(x, axes):
    return jax.nn.standardize(x, axes, epsilon=1e-5)


def vae_init(key, case):
    features, hidden, latent = case.features, case.hidden, case.latent
    return layers(key, (features, hidden), (hidden, 2 * latent), (latent, hidden), (hidden, features))


def vae_loss(params, key, batch, beta=1):
    mean, log_variance = jnp.split(mlp(*params[:2], batch), 2, axis=1)
    logits = mlp(*params[2:], mean + jnp.exp(0.5 * log_variance) * jax.random.normal(key, mean.shape))
    kl = 0.5 * (mean**2 + jnp.exp(log_variance) - 1 - log_variance).sum()
    return ((jax.nn.softplus(logits) - batch * logits).sum() + beta * kl) / len(batch)


def simclr_init(key, case):
    kernels = [(3, 3, *pair) for pair in pairwise([1, case.hidden // 4, case.hidden // 2, case.hidden])]
    *convolutions, first, second = layers(key, *kernels, (case.hidden, case.hidden), (case.hidden, case.latent))
    return [(weight, *affine(len(bias))) for weight, bias in convolutions], (first, second)


def simclr_loss(params, key, batch):
    """It is spared batch norm's running statistics."""
    (blocks, head), convolve = params, conv_by_patches if jax.default_backend() == "cpu" else conv
    x = jnp.concatenate([batch, batch])
    x = x * jax.random.bernoulli(key, 1 - HIDDEN_PIXELS, x.shape)
    for weight, scale, bias in blocks:
        x = relu(standardized(convolve(weight, x, 2), (0, 1, 2)) * scale + bias)
    z = mlp(*head, x.mean((1, 2)))
    z = z / jnp.linalg.norm(z, axis=1, keepdims=True)
    logits = jnp.where(jnp.eye(len(z), dtype=bool), -jnp.inf, z @ z.T / TEMPERATURE)
    return (jax.nn.logsumexp(logits, 1) - (z * jnp.roll(z, len(batch), 0)).sum(1) / TEMPERATURE).mean()


def unet_init(key, case):
    fine, coarse, (key, *block_keys) = case.hidden, 2 * case.hidden, jax.random.split(key, 4)
    blocks = [
        [*layers(k, (3, 3, width, width), (3, 3, width, width), (EMBEDDING, 2 * width)), affine(width)]
        for k, width in zip(block_keys, (fine, coarse, fine), strict=True)
    ]
    ends = layers(key, (case.latent, EMBEDDING), (3, 3, 1, fine), (3, 3, fine, coarse), (1, 1, coarse, fine))
    return blocks, ends, jax.tree.map(jnp.zeros_like, layers(key, (3, 3, fine, 1), (EMBEDDING, 1)))


def unet_loss(params, key, batch):
    (down, middle, up), (embed, first, halve, narrow), (output, gate) = params

    def convolve(layer, x, stride=1):
        return conv(layer[0], x, stride) + layer[1]

    def block(params, h):
        first, second, film, (scale, bias) = params
        groups = math.gcd(h.shape[3] // 4, 8)
        y = standardized(convolve(first, silu(h)).reshape(*h.shape[:3], groups, -1), (1, 2, 4)).reshape(h.shape)
        gain, shift = jnp.split(dense(film, embedded)[:, None, None], 2, axis=3)
        return h + convolve(second, silu((y * scale + bias) * (1 + gain) + shift))

    time_key, noise_key = jax.random.split(key)
    t, noise = jax.random.randint(time_key, (len(batch),), 0, TIMES), jax.random.normal(noise_key, batch.shape)
    signal = jnp.asarray(np.cumprod(1 - np.linspace(*BETAS, TIMES)), jnp.float32)[t, None, None, None]
    x = jnp.sqrt(signal) * batch + jnp.sqrt(1 - signal) * noise
    embedded = silu(dense(embed, jnp.cos(t[:, None] / TIMES * jnp.arange(1, len(embed[0]) + 1))))
    skip = block(down, convolve(first, x))
    h = convolve(narrow, block(middle, convolve(halve, skip, 2)))
    h = block(up, skip + h.repeat(2, 1).repeat(2, 2))
    guess = convolve(output, silu(h)) + dense(gate, embedded)[:, None, None] * x
    return ((guess - noise) ** 2).sum() / len(batch)


def transformer_init(key, case):
    width, (embedding_key, output_key, *block_keys) = case.hidden, jax.random.split(key, 2 + DEPTH)
    shapes = (width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)
    blocks = [[*layers(k, *shapes), affine(width), affine(width)] for k in block_keys]
    time, feature = jnp.arange(case.features)[:, None], jnp.arange(width)
    positions = jnp.sin(time * 10_000 ** (-(feature - feature % 2) / width) + feature % 2 * (math.pi / 2))
    embedding = jax.random.normal(embedding_key, (LEVELS, width))
    return embedding, positions, blocks, affine(width), *layers(output_key, (width, LEVELS))


def transformer_loss(params, key, tokens, heads):
    embedding, positions, blocks, last_norm, output = params

    def norm(layer, x):
        return standardized(x, -1) * layer[0] + layer[1]

    x = embedding[jnp.pad(tokens[:, :-1], [(0, 0), (1, 0)])] + positions
    for qkv, out, first, second, mixing_norm, dense_norm in blocks:
        q, k, v = jnp.split(dense(qkv, norm(mixing_norm, x)).reshape(*tokens.shape, 3 * heads, -1), 3, axis=2)
        x = x + dense(out, causal_attention(q, k, v).reshape(x.shape))
        x = x + mlp(first, second, norm(dense_norm, x), partial(gelu, approximate=False))
    return -jnp.take_along_axis(log_softmax(dense(output, norm(last_norm, x))), tokens[..., None], 2).mean()


MODELS = {
    "vae": (vae_init, vae_loss),
    "simclr": (simclr_init, simclr_loss),
    "unet": (unet_init, unet_loss),
    "transformer": (transformer_init, transformer_loss),
}


def adam(params, moments, grads, count, rate):
    first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, moments[0], grads)
    second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, moments[1], grads)
    size, correction = rate / (1 - 0.9**count), 1 / (1 - 0.999**count)
    params = jax.tree.map(lambda p, m, v: p - size * m / (jnp.sqrt(v * correction) + 1e-8), params, first, second)
    return params, (first, second)


def start(key, case, rows):
    params = MODELS[case.model][0](key, case)
    zeros = jax.tree.map(jnp.zeros_like, params)
    return params, (zeros, zeros), jnp.arange(rows)


def step(case, keys, data, carry, count, *, rate=RATE, **settings):
    (params, moments, order), per_epoch = carry, len(data) // case.batch
    order_key, noise_key = keys
    order = jax.lax.cond(
        count % per_epoch == 0,
        lambda: jax.random.permutation(jax.random.fold_in(order_key, count), len(data)),
        lambda: order,
    )
    batch = data[jax.lax.dynamic_slice_in_dim(order, count % per_epoch * case.batch, case.batch)]
    loss = partial(MODELS[case.model][1], **settings)
    value, grads = jax.value_and_grad(loss)(params, jax.random.fold_in(noise_key, count), batch)
    return (*adam(params, moments, grads, count + 1, rate), order), value


def contender(case, x):
    settings = {"heads": case.latent} if case.model == "transformer" else {}
    data, take_step = jnp.asarray(np.moveaxis(x, 1, -1)), partial(step, case, **settings)

    @partial(jax.jit, static_argnums=2)
    @partial(jax.vmap, in_axes=(0, None, None))
    def scanned(seed, data, steps):
        keys = jax.random.split(jax.random.key(seed), 3)
        return jax.lax.scan(partial(take_step, keys[1:], data), start(keys[0], case, len(x)), jnp.arange(steps))[1]

    begin, one_step = jax.jit(start, static_argnums=(1, 2)), jax.jit(take_step)

    def step_by_step(seed, steps):
        keys = jax.random.split(jax.random.key(seed), 3)
        carry, keys, losses = begin(keys[0], case, len(x)), keys[1:], []
        for count in range(steps):
            carry, value = one_step(keys, data, carry, count)
            losses.append(value)
        return jax.device_get(losses)

    if case.model in STEP_BY_STEP and jax.default_backend() == "cpu":
        return lambda steps, seeds: np.array([step_by_step(seed, steps) for seed in seeds])
    return lambda steps, seeds: np.asarray(scanned(np.array(seeds), data, steps))
