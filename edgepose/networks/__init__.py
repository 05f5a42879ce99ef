"""Torch modules and checkpoints."""
