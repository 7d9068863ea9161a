"""Values that are hard on narrow operands: factors for unit normal rows and queries, which keep the scores small."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from latentkv.bench.cases import MX_BLOCK, Values

_MOST_EXPONENT = 37  # which takes normal values to about 2^-40 and 2^40


class Factors(NamedTuple):
    """What the rows, [rows, width], and a query, [..., width], are multiplied by."""

    rows: torch.Tensor
    q: torch.Tensor


def _powers_of_two(*shape: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-_MOST_EXPONENT, _MOST_EXPONENT + 1, shape, generator=generator).float().exp2()


def _normal(_rows: int, _width: int) -> Factors:
    return Factors(torch.ones(1), torch.ones(1))


def _outliers(size: float, _rows: int, width: int) -> Factors:
    """Large channels in the cache, others in the query, and a block of zeros in every row."""
    columns = torch.ones(width)
    columns[3::180], columns[109::150] = size, 1 / size
    is_zero = torch.arange(width) // MX_BLOCK == 2
    return Factors(columns.masked_fill(is_zero, 0), 1 / columns)


def _extreme_columns(_rows: int, width: int) -> Factors:
    columns = _powers_of_two(width // MX_BLOCK).repeat_interleave(MX_BLOCK)
    return Factors(columns, 1 / columns)


def _extreme_tokens(rows: int, _width: int) -> Factors:
    return Factors(_powers_of_two(rows, 1), torch.tensor([2.0**-_MOST_EXPONENT]))


def _extreme_blocks(rows: int, width: int) -> Factors:
    blocks = _powers_of_two(rows, width // MX_BLOCK).repeat_interleave(MX_BLOCK, dim=1)
    return Factors(blocks, torch.tensor([2.0**-_MOST_EXPONENT]))


FACTORS: dict[Values, Callable[[int, int], Factors]] = {
    "normal": _normal,
    "outliers-100": partial(_outliers, 100),
    "outliers-3000": partial(_outliers, 3000),
    "extreme-columns": _extreme_columns,
    "extreme-tokens": _extreme_tokens,
    "extreme-blocks": _extreme_blocks,
}
