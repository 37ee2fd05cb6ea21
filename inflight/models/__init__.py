"""Checkpoints, their configuration, and the models that are built from them."""
