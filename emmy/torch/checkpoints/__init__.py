"""Reads checkpoints, quantised or not, into transformers models, a layer at a time."""
