"""Losses that pick an example's other view out of negatives, by cosine similarity over a temperature.

NT-Xent (Chen et al., 2020) takes the negatives from the batch, and InfoNCE (van den Oord et al., 2018) is given them.
Memory grows with the rows and the negatives, not with their product. A zero row has cosine 0 with everything.
"""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from fnunsup import _checks, _collectives
from fnunsup._numerics import Scalar, cast, float_dtype
from fnunsup.objectives import _arguments
from fnunsup.objectives._blockwise import blockwise

_BLOCK = 1 << 22  # similarities held at once, by each run


def nt_xent(
    z1: Float[Tensor, "rows width"],
    z2: Float[Tensor, "rows width"],
    temperature: Scalar,
    *,
    groups: Int[Tensor, " rows"] | None = None,
) -> Tensor:
    """For each example, the mean loss of its two directed pairs, to be minimised.

    Row i of `z1` and of `z2` are two views of one example, and all other rows of both are negatives,
    so each value depends on the whole batch. Examples with the same integer in `groups` are not each
    other's negatives, nor are they positives.

    Args:
        z1, z2: The embeddings of the two views. They are normalised here.
        temperature: What the cosines are divided by. A lower one gives the nearest negatives more weight.
    """
    z = _arguments.unit_rows(torch.cat(_arguments.pair(z1=z1, z2=z2)))
    rows = len(z1)
    if groups is None:
        first = _collectives.own_rows(rows).start
        groups = torch.arange(first, first + rows, device=z.device)
    _checked_groups("groups", groups, rows)
    # When ranks share a batch, the negatives are those of all of them.
    negatives = _collectives.all_gather(z.unflatten(0, (2, rows)).movedim(0, 1)).movedim(1, 0).flatten(0, 1)
    both = groups.repeat(2), _collectives.all_gather(groups).repeat(2)
    losses = _cross_entropy(z, z.roll(rows, 0), negatives, temperature, *both)
    return 0.5 * (losses[:rows] + losses[rows:])


def info_nce(
    queries: Float[Tensor, "rows width"],
    keys: Float[Tensor, "rows width"],
    negatives: Float[Tensor, "negatives width"],
    temperature: Scalar,
    *,
    groups: Int[Tensor, " rows"] | None = None,
    negative_groups: Int[Tensor, " negatives"] | None = None,
) -> Tensor:
    """For each query, the cross-entropy of its own key against all `negatives`, to be minimised.

    All three are normalised here, and all get gradients. A negative whose group is the query's is left out.

    Args:
        queries, keys: Embeddings. Row i of `keys` is the positive of query i.
        negatives: Embeddings that all queries share, such as a queue of earlier keys.
        temperature: What the cosines are divided by.
        groups, negative_groups: An integer for each query and for each negative. Pass both or neither.
    """
    queries, keys = _arguments.pair(queries=queries, keys=keys)
    _arguments.tensors(negatives=negatives)
    if negatives.shape[1:] != queries.shape[1:] or not len(negatives):
        raise ValueError(f"`negatives` must be [one or more, {queries.shape[1]}], not {tuple(negatives.shape)}")
    labels = []
    if groups is not None and negative_groups is not None:
        labels.append(_checked_groups("groups", groups, len(queries)))
        labels.append(_checked_groups("negative_groups", negative_groups, len(negatives)))
    elif groups is not None or negative_groups is not None:
        raise ValueError("`groups` and `negative_groups` are compared with each other; pass both or neither")
    dtype = torch.promote_types(queries.dtype, float_dtype(negatives))
    queries, keys, negatives = (_arguments.unit_rows(z.to(dtype)) for z in (queries, keys, negatives))
    return _cross_entropy(queries, keys, negatives, temperature, *labels)


def _cross_entropy(queries: Tensor, keys: Tensor, negatives: Tensor, temperature: Scalar, *groups: Tensor) -> Tensor:
    """Of unit rows. `groups` is empty, or those of the queries and of the negatives."""
    _arguments.one_number("temperature", temperature)
    _checks.within("temperature", temperature, 0, open_low=True)
    scaled = queries / cast(temperature, queries)

    def log_sum(scaled: Tensor, *others: Tensor) -> Tensor:
        *groups, negatives = others
        # Autocast would round the product to half precision here, but not when it is computed again.
        with torch.autocast(scaled.device.type, enabled=False):
            logits = scaled @ negatives.T
        if groups:
            # Finite, so that a row with no negative left has a loss of 0 and no NaN in its gradient.
            logits = logits.masked_fill(groups[0][:, None] == groups[1], torch.finfo(logits.dtype).min / 2)
        return logits.logsumexp(1)

    rivals = blockwise(log_sum, max(1, _BLOCK // len(negatives)), [scaled, *groups[:1]], [*groups[1:], negatives])
    return F.softplus(rivals - (scaled * keys).sum(1), threshold=40)


def _checked_groups(name: str, groups: Tensor, rows: int) -> Tensor:
    _arguments.tensors(**{name: groups})
    if groups.shape != (rows,) or groups.is_floating_point():
        raise ValueError(
            f"`{name}` must hold one integer for each of {rows} rows, not {groups.dtype} {tuple(groups.shape)}"
        )
    return groups
