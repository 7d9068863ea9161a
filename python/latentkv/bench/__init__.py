"""The benchmark behind `latentkv bench`; docs/benchmarks.md gives its method.

`suites` has the cases and their `metrics`, `runner` measures them, and `report` holds the figures, which `tables` and
`plot` show. Only measuring needs PyTorch: a saved report can be shown anywhere.
"""
