"""Ways to run a batched step: `programs` has them, and the other files have what they need."""
