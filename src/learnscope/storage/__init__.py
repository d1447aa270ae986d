"""Atomic writes, serializers, caches, run directories and migrations."""
