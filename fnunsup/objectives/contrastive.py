"""Losses that pick an example's other view out of negatives, by cosine similarity over a temperature.

NT-Xent (Chen et al., 2020) takes the negatives from the batch, and InfoNCE (van den Oord et al., 2018) is given them.
The losses of CLIP (Radford et al., 2021) and SigLIP (Zhai et al., 2023) take them from the batch's other modality.
Memory grows with the rows and the negatives, not with their product. A zero row has cosine 0 with everything.
"""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from fnunsup import _checks, _collectives
from fnunsup._blockwise import blockwise
from fnunsup._numerics import Scalar, cast, float_dtype
from fnunsup.objectives import _arguments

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
    groups = _groups_or_rows(groups, rows, z.device)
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
        labels.append(_arguments.checked_groups("groups", groups, len(queries)))
        labels.append(_arguments.checked_groups("negative_groups", negative_groups, len(negatives)))
    elif groups is not None or negative_groups is not None:
        raise ValueError("`groups` and `negative_groups` are compared with each other; pass both or neither")
    dtype = torch.promote_types(queries.dtype, float_dtype(negatives))
    queries, keys, negatives = (_arguments.unit_rows(z.to(dtype)) for z in (queries, keys, negatives))
    return _cross_entropy(queries, keys, negatives, temperature, *labels)


def clip(
    z1: Float[Tensor, "rows width"],
    z2: Float[Tensor, "rows width"],
    temperature: Scalar,
    *,
    groups: Int[Tensor, " rows"] | None = None,
) -> Tensor:
    """For each pair, the mean of two cross-entropies, to be minimised: each side picks its partner from the other.

    Row i of `z1` and of `z2` are partners. Unlike in `nt_xent`, rows of one side are not each other's negatives.

    Args:
        z1, z2: The embeddings of the two modalities. They are normalised here.
        temperature: What the cosines are divided by. It gets a gradient.
        groups: An integer for each pair. Pairs of one group are not each other's negatives, nor are they positives.

    >>> clip(torch.eye(2), torch.eye(2), 1.0)  # log(1 + 1/e)
    tensor([0.3133, 0.3133])
    """
    z1, z2 = map(_arguments.unit_rows, _arguments.pair(z1=z1, z2=z2))
    groups = _groups_or_rows(groups, len(z1), z1.device)
    all_z1, all_z2 = _collectives.all_gather(torch.stack([z1, z2], 1)).unbind(1)
    both = groups, _collectives.all_gather(groups)
    there, back = _cross_entropy(z1, z2, all_z2, temperature, *both), _cross_entropy(z2, z1, all_z1, temperature, *both)
    return 0.5 * (there + back)


def siglip(
    z1: Float[Tensor, "rows width"],
    z2: Float[Tensor, "rows width"],
    temperature: Scalar,
    bias: Scalar,
    *,
    groups: Int[Tensor, " rows"] | None = None,
) -> Tensor:
    """For each row of `z1`, the logistic losses of "is this my partner?", summed over `z2`, to be minimised.

    The logit is cosine / temperature + bias, and row i of `z1` and of `z2` are partners.

    Args:
        z1, z2, temperature, groups: As in `clip`.
        bias: Negative, since nearly all pairings are wrong. It gets a gradient.

    >>> siglip(torch.eye(2), torch.eye(2), 0.5, -1.0)  # 2·log(1 + 1/e)
    tensor([0.6265, 0.6265])
    """
    z1, z2 = map(_arguments.unit_rows, _arguments.pair(z1=z1, z2=z2))
    groups = _groups_or_rows(groups, len(z1), z1.device)
    _arguments.one_number("bias", bias)
    scaled, bias = _scaled(z1, temperature), z1.new_zeros(()) + cast(bias, z1)

    def false_matches(scaled: Tensor, groups: Tensor, negatives: Tensor, all_groups: Tensor, bias: Tensor) -> Tensor:
        losses = F.softplus(_logits(scaled, negatives) + bias, threshold=40)
        return losses.masked_fill(groups[:, None] == all_groups, 0).sum(1)

    negatives, all_groups = _collectives.all_gather(z2), _collectives.all_gather(groups)
    rivals = blockwise(false_matches, max(1, _BLOCK // len(negatives)), [scaled, groups], [negatives, all_groups, bias])
    return rivals + F.softplus(-(scaled * z2).sum(1) - bias, threshold=40)


def _cross_entropy(queries: Tensor, keys: Tensor, negatives: Tensor, temperature: Scalar, *groups: Tensor) -> Tensor:
    """Of unit rows. `groups` is empty, or those of the queries and of the negatives."""
    scaled = _scaled(queries, temperature)

    def log_sum(scaled: Tensor, *others: Tensor) -> Tensor:
        *groups, negatives = others
        logits = _logits(scaled, negatives)
        if groups:
            # Finite, so that a row with no negative left has a loss of 0 and no NaN in its gradient.
            logits = logits.masked_fill(groups[0][:, None] == groups[1], torch.finfo(logits.dtype).min / 2)
        return logits.logsumexp(1)

    rivals = blockwise(log_sum, max(1, _BLOCK // len(negatives)), [scaled, *groups[:1]], [*groups[1:], negatives])
    return F.softplus(rivals - (scaled * keys).sum(1), threshold=40)


def _scaled(queries: Tensor, temperature: Scalar) -> Tensor:
    _arguments.one_number("temperature", temperature)
    _checks.within("temperature", temperature, 0, open_low=True)
    return queries / cast(temperature, queries)


def _logits(scaled: Tensor, negatives: Tensor) -> Tensor:
    # Autocast would round the product to half precision here, but not when it is computed again.
    with torch.autocast(scaled.device.type, enabled=False):
        return scaled @ negatives.T


def _groups_or_rows(groups: Tensor | None, rows: int, device: torch.device) -> Tensor:
    """By default, each row of the whole batch is a group."""
    if groups is None:
        first = _collectives.own_rows(rows).start
        groups = torch.arange(first, first + rows, device=device)
    return _arguments.checked_groups("groups", groups, rows)
