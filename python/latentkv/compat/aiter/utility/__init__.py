"""aiter.utility."""

from latentkv.compat.aiter import dtypes

__all__ = ["dtypes"]
