"""The protocol, its combinators, and the one loop that trains every method. Its public names are `fu.<name>`.

- What an algorithm is: `protocol`, and the combinators in `descent`, `expectation` and `composition`.
- One run's step: `step`, `batches`, `evaluation`. `family` is the same for stacked runs.
- A call: `api` checks `options`, `configs`, `inputs` and `memory`; `planning` starts the runs; `loop` trains them.
- Stacked runs in training: a `cohort` takes its steps by one of the `programs`, and notes them in a `ledger`.
- What can go wrong: `purity` and `python_state` before training; `failures`, `drift` and `salvage` during it;
  `likeness` in tables.
- Speed: `tracing`, `compilation`, `cpu`, `cuda`, `hints`. Several processes: `ranks`, `sharing`, `agreement`.
- Results: `run`, `runs`, `record`, `contrasts`, `labels` and `storage`.
"""
