"""Checks that the ranks of a job make the same call and, if they share batches, compute the same run."""

from collections.abc import Sequence
from typing import Any

import torch

from fnunsup import _collectives, tree
from fnunsup.train.distributed.ranks import Team
from fnunsup.train.engine.family import Family
from fnunsup.train.engine.inputs import Inputs
from fnunsup.train.engine.options import Options
from fnunsup.train.engine.planning import Plan
from fnunsup.train.protocol import State
from fnunsup.train.storage import identity


def check_same_call(team: Team, call: dict[str, Any], options: Options) -> None:
    settings = {"steps": options.steps, "distribute": options.distribute, "checkpoint": bool(options.checkpoint)}
    first, *others = team.exchange(call | {"settings": call["settings"] | settings})
    for rank, other in enumerate(others, 1):
        if differences := identity.differences(first, other):
            listed = "".join(f"\n- {difference}" for difference in differences)
            raise ValueError(
                f"rank {rank} is making another call than rank 0. Give all ranks the same arguments and data, "
                f"or pass distribute=None. From rank 0 to rank {rank}:{listed}"
            )


def check_same_step(team: Team, family: Family, plan: Plan, inputs: Sequence[Inputs], options: Options) -> None:
    """The step that was tried on one rank must give the same metrics when the ranks share its rows."""
    if team.size == 1 or plan.errors:
        return
    trial = plan.trial(inputs)
    size = options.trial_size(tree.rows(trial.data))
    with _collectives.bound(team.shard(size)):
        _, shared, _ = family.step(*trial, size=size, shuffle=bool(options.batch_size))
    for name, alone in plan.metrics[0].items():
        if not torch.allclose(shared[name], alone, rtol=1e-3, atol=1e-6, equal_nan=True):
            raise ValueError(
                f"this algorithm cannot use distribute='batches': its first {name!r} is {float(alone):g} on one rank "
                f"but {float(shared[name]):g} on {team.size}, so it couples rows, or draws noise outside its loss"
            )


def check_same_state(team: Team, states: State) -> None:
    """Ranks that share batches compute the same bits, unless the step uses its rows without telling the others."""
    sums = {path: repr(x.double().sum().item()) for path, x in tree.paths(states).items()}
    gathered = team.exchange(sums)
    if paths := [path for path in sums if len({own[path] for own in gathered}) > 1]:
        raise ValueError(
            f"the ranks disagree on {paths[:5]}, so this algorithm cannot use distribute='batches': its state must "
            "depend on the batch only through the gradients of `descend` or the statistics of `em`"
        )
