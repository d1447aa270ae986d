"""Exact influence scores, their validation by retraining, and selection by them."""
