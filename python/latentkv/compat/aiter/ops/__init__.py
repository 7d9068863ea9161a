"""aiter.ops."""
