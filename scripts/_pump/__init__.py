"""The parts of scripts/pump.py."""
