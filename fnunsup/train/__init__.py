"""The protocol, its combinators, and the one loop that trains every method. Its public names are `fu.<name>`.

Read `protocol` first, then the combinators in `descent`, `expectation` and `composition`.

One step passes through four files: `api.sweep` lists the runs, `engine.loop` takes their steps, `engine.step` maps
one run's step over them, and `descent` calls the loss and the optimizer.
"""
