"""Every option, defined once: each field is a CLI flag, a keyword argument and a YAML key.

Nothing here imports torch, so that `--help` is fast.
"""
