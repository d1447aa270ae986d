"""Finds a fine-tune's regressions, and attributes them to training rows."""
