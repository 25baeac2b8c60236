"""Checks that the ranks of a job make the same call and, if they share batches, compute the same run."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fnunsup import _collectives, tree
from fnunsup.train.distributed.group import ProcessGroup
from fnunsup.train.engine.run_batch import RunBatch
from fnunsup.train.engine.sources import RunData, Sources
from fnunsup.train.protocol import State
from fnunsup.train.results import record
from fnunsup.train.storage import identity


def check_same_call(
    group: ProcessGroup, chunks: Sequence[RunBatch], started: Sequence[RunBatch], sources: Sources
) -> None:
    if group.size == 1:
        return
    settings = [
        own.settings() | {"steps": own.steps, "distribute": own.distribute, "checkpoint": bool(own.checkpoint)}
        for own in (batch.options for batch in started)
    ]
    inputs = [identity.of_inputs(prints) for _, prints in sorted(sources.fingerprints.items())]
    call: list[dict[str, Any]] = [
        identity.of_runs(chunks) | {"runs in each batch": list(map(len, started))},
        {name: record.digest(own[name] for own in inputs) for name in inputs[0]},
        *settings,
        *((batch.facts or {}).get("facts", {}) for batch in started),
    ]
    first, *others = group.exchange(call)
    for rank, other in enumerate(others, 1):
        if differences := next(filter(None, map(identity.compared, first, other)), None):
            listed = "".join(f"\n- {difference}" for difference in differences)
            raise ValueError(
                f"rank {rank} is making another call than rank 0. Give all ranks the same arguments and data, "
                f"or pass distribute=None. From rank 0 to rank {rank}:{listed}"
            )


def check_same_step(group: ProcessGroup, batch: RunBatch, given: Mapping[int, RunData]) -> None:
    """The step that was tried on one rank must give the same metrics when the ranks share its rows."""
    if group.size == 1 or batch.errors:
        return
    trial = batch.trial
    with _collectives.bound(group.axis(trial.size)):
        _, shared, _ = trial.step(batch.algorithm, given[trial.run].data)
    for name, alone in trial.metrics.items():
        if not torch.allclose(shared[name], alone, rtol=1e-3, atol=1e-6, equal_nan=True):
            raise ValueError(
                f"this algorithm cannot use distribute='batches': its first {name!r} is {float(alone):g} on one rank "
                f"but {float(shared[name]):g} on {group.size}, so it couples rows, or draws noise outside its loss"
            )


def check_same_state(group: ProcessGroup, states: State) -> None:
    """Ranks that share batches compute the same bits, unless the step uses its rows without telling the others."""
    if group.size == 1:
        return
    sums = {path: repr(x.double().sum().item()) for path, x in tree.paths(states).items()}
    gathered = group.exchange(sums)
    if paths := [path for path in sums if len({own[path] for own in gathered}) > 1]:
        raise ValueError(
            f"the ranks disagree on {paths[:5]}, so this algorithm cannot use distribute='batches': its state must "
            "depend on the batch only through the gradients of `descend` or the statistics of `em`"
        )
