"""Ways to run a batched step: `programs` has them, and the other files have what they need.

- By default on a CPU: `replay`, of a `recording` that `codegen` has made a function.
- With `compile`: `tracing`, `rewrites`, `compilation` by `inductor`, and `cpu`.
- On a GPU: `tracing` and `cuda`.
"""
