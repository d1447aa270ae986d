"""The version, which is also available when the source runs from PYTHONPATH."""

VERSION = "0.2.0"
