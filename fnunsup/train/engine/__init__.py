"""How `fit` and `sweep` train.

A `RunBatch` is runs that train together. Its `BatchedAlgorithm` is their algorithm under `vmap`, and its `StepInputs`
are the tensors that tell them apart. A run has an index in the sweep, and a row in its batch.

- Before training: `options`, `configs` and `sources` check the call, `memory` that it fits, and `setup` starts the
  runs and tries a step, with `purity`, `python_state` and `generators`.
- In training: `loop` takes the runs through their stages, and a `trainer` repeats `step`, runs `evaluation` and keeps a
  `history`. The rows come from `batches`, `datasets` or `streams`.
- When it ends badly: `failures` for one run, `interruption` for the call.
"""
