"""What can be counted of the AMD decode kernels without a card. These are no measured speeds."""

import argparse
import json
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchmarks.amd_code import CodeObject, mean_bytes_in_flight

if TYPE_CHECKING:
    from latentkv.cli.table import Table

COMPUTE_UNITS = 16  # two on each die
BLOCK_WAVES = 4
PAGE_SIZE = 64

# What the longer request adds is whole turns of the main loop, with a page table lookup among them.
SHORT, LONG = 256, 512


@dataclass(frozen=True)
class Card:
    name: str
    bytes_per_second: float
    compute_units: int
    clock: float

    def clocks_for(self, byte_count: float) -> float:
        """The time in which memory gives one compute unit that many bytes."""
        return byte_count * self.compute_units * self.clock / self.bytes_per_second


CARDS = {"gfx950": Card("MI355X", 8e12, 256, 2.4e9), "gfx942": Card("MI300X", 5.3e12, 304, 2.1e9)}


@dataclass(frozen=True)
class LoopCounts:
    """Of the main loop. Clocks and bytes are for one token, and clocks are one compute unit's."""

    cache_bytes: float
    issue_clocks: float
    lds_clocks: float
    bank_conflicts: int  # in the whole kernel
    bytes_in_flight: float  # of one compute unit
    bytes_from_memory: float  # if each die's L2 keeps what it has read


def _launch_counts(format: str, rows: int, requests: int, length: int) -> tuple[dict[str, Any], float]:
    """The executor's counts of one call's decode kernel, and the bytes of a token."""
    import torch

    import latentkv as lkv

    dtype = torch.float16 if format == "fp16" else torch.bfloat16
    tensor_scale = 1.0 if format in ("fp8", "fp8_fnuz") else None
    cache = lkv.Cache.empty(requests * length // PAGE_SIZE, PAGE_SIZE, format, scale=tensor_scale)
    planes = [plane for plane in (cache.data, cache.rope, cache.scale) if isinstance(plane, torch.Tensor)]
    for plane in planes:
        plane.view(torch.uint8).zero_()
    with tempfile.NamedTemporaryFile("r") as log:
        os.environ["LATENTKV_EXECUTOR_COUNTS"] = log.name
        lkv.decode(
            torch.zeros(requests, rows, cache.latent_dim + cache.rope_dim, dtype=dtype),
            cache,
            sm_scale=1.0,
            block_table=torch.arange(cache.pages, dtype=torch.int32).view(requests, -1),
            seq_lens=torch.full((requests,), length, dtype=torch.int32),
        )
        del os.environ["LATENTKV_EXECUTOR_COUNTS"]
        (counts,) = (launch for launch in map(json.loads, log) if launch["kernel"] == f"lkv_decode_{format}")
    return counts, sum(plane.nbytes for plane in planes) / (requests * length)


def count_loop(code: CodeObject, format: str, rows: int) -> LoopCounts:
    """Runs two calls in which each CTA group has one request, and takes the difference."""
    group_size = -(-rows // 64)
    requests = COMPUTE_UNITS // group_size
    (short, _), (long, cache_bytes) = (_launch_counts(format, rows, requests, length) for length in (SHORT, LONG))
    fork = next(i for i, (one, other) in enumerate(zip(short["path"], long["path"], strict=False)) if one != other)
    loop = [code.instructions[address] for address in long["path"][fork:][: len(long["path"]) - len(short["path"])]]
    tokens = requests * (LONG - SHORT)
    return LoopCounts(
        cache_bytes=cache_bytes,
        issue_clocks=code.clocks(loop) * COMPUTE_UNITS / tokens,
        lds_clocks=(long["lds_cycles"] - short["lds_cycles"]) / tokens,
        bank_conflicts=long["lds_conflict_cycles"],
        bytes_in_flight=BLOCK_WAVES * mean_bytes_in_flight(loop),
        bytes_from_memory=(long["die_bytes_read"] - short["die_bytes_read"]) / tokens,
    )


def _table(code: CodeObject, formats: Sequence[str], rows: int) -> "Table":
    from latentkv.cli.table import Table

    card = CARDS[code.target]
    lines = []
    for format in formats:
        loop, kernel = count_loop(code, format, rows), code.kernels[f"lkv_decode_{format}"]
        clocks = (card.clocks_for(loop.cache_bytes), loop.issue_clocks, loop.lds_clocks)
        lines.append(
            [
                format,
                *(f"{count:.1f}" for count in clocks),
                *map(str, (loop.bank_conflicts, kernel.registers, kernel.spills)),
                f"{loop.bytes_in_flight / 1000:.0f}",
                f"{card.clocks_for(loop.bytes_in_flight) / card.clock * 1e6:.1f}",
                f"{loop.bytes_from_memory / loop.cache_bytes:.2f}",
            ]
        )
    header = [
        "format",
        "memory",
        "issue",
        "LDS",
        "conflicts",
        "registers",
        "spills",
        "kB in flight",
        "covers us",
        "reads",
    ]
    title = f"{code.target}, {rows} query rows: clocks a token a CU, against the {card.name}'s memory"
    return Table(title, header, lines, numeric=range(1, len(header)))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.amd_counts", description=__doc__)
    parser.add_argument("build", type=Path, help="a build folder with LATENTKV_EXECUTOR=ON and its libraries in lib/")
    parser.add_argument("--target", choices=CARDS, default="gfx950")
    parser.add_argument("--formats", nargs="+", help="default: all that have a kernel")
    parser.add_argument("--rows", type=int, nargs="+", choices=(16, 32, 64, 128), default=(16, 64, 128))
    parser.add_argument("--markdown", action="store_true")
    options = parser.parse_args(argv)
    path = options.build / f"src/hip/decode/decode.{options.target}.co"
    if not path.is_file():
        parser.error(f"{path} does not exist; build with -DLATENTKV_EXECUTOR=ON")
    code = CodeObject(path, options.target)
    known = [name.removeprefix("lkv_decode_") for name in code.kernels]
    if unknown := set(options.formats or ()) - set(known):
        parser.error(f"--formats has {', '.join(sorted(unknown))}; there are kernels for {', '.join(known)}")

    # The package reads these as it loads, so it is imported only from here on.
    os.environ["LATENTKV_LIBRARY_DIR"] = str(options.build / "lib")
    os.environ["LATENTKV_EMULATE"] = options.target
    os.environ["LATENTKV_EXECUTOR_CUS"] = str(COMPUTE_UNITS)
    from latentkv.cli.table import Output

    for rows in options.rows:
        Output(options.markdown).table(_table(code, options.formats or known, rows))
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
