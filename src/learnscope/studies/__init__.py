"""Reproductions of published studies, built on the public functions of the library."""
