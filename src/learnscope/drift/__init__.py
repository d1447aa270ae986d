"""Distances between a base model and its fine-tunes: outputs, activations and weights."""
