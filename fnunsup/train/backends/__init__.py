"""Ways to run a step."""
