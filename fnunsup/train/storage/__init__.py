"""Saving, loading and checkpoints. docs/storage.md describes the format."""
