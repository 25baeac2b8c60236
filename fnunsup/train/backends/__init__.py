"""Ways to run a batched step: `programs` has them, and the other files have what they need.

- By default on a CPU: `recording` and `replay`.
- With `compile`: `tracing`, `compilation` and `cpu`. On a GPU: `tracing` and `cuda`.
"""
