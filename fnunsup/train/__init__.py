"""The protocol, its combinators and the one training loop. The public names are exported as `fu.<name>`."""
