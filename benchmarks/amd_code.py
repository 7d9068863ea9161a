"""AMD machine code as LLVM's tools see it."""

import re
import subprocess
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

LANES = 64
SLOT_CLOCKS = 4  # llvm-mca counts a wave's issue slots
MFMA_SLOTS = 4
LANE_BYTES = {"ubyte": 1, "dword": 4, "dwordx2": 8, "dwordx3": 12, "dwordx4": 16}


def _llvm(tool: str, *arguments: str | Path, text: str | None = None) -> str:
    return subprocess.check_output([f"llvm-{tool}-22", *arguments], input=text, text=True)


@dataclass(frozen=True)
class Kernel:
    registers: int
    spills: int  # of vector and scalar registers


class CodeObject:
    def __init__(self, path: Path, target: str) -> None:
        self.target = target
        listing = re.findall(r"^\t(.+?) *// ([0-9A-F]+):", _llvm("objdump", "--disassemble", path), re.MULTILINE)
        self.instructions: dict[int, str] = {int(address, 16): text for text, address in listing}
        notes = _llvm("readelf", "--notes", path)
        columns = (
            re.findall(rf"\.{field}: +(\w+)", notes)
            for field in ("name", "vgpr_count", "vgpr_spill_count", "sgpr_spill_count")
        )
        self.kernels = {
            name: Kernel(int(registers), int(vector_spills) + int(scalar_spills))
            for name, registers, vector_spills, scalar_spills in zip(*columns, strict=True)
        }

    def clocks(self, loop: Sequence[str]) -> float:
        """For one turn of one wave, by llvm-mca. Barriers are left out, since it gives each a nominal 500 slots."""
        turns = 20
        report = _llvm(
            "mca",
            "-mtriple=amdgcn-amd-amdhsa",
            f"-mcpu={self.target}",
            f"-iterations={turns}",
            "-all-views=false",
            "-summary-view",
            text="\n".join(instruction for instruction in loop if instruction != "s_barrier"),
        )
        (slots,) = re.findall(r"Total Cycles: +(\d+)", report)
        return SLOT_CLOCKS * int(slots) / turns


def mean_bytes_in_flight(loop: Sequence[str]) -> float:
    """The bytes that a wave has asked for and not yet waited for, over the time of a loop's second turn."""
    loads: deque[int] = deque()
    by_slot: list[int] = []
    for instruction in (*loop, *loop):
        mnemonic = instruction.split()[0]
        if mnemonic.startswith("global_load_"):
            loads.append(LANES * LANE_BYTES[mnemonic.removeprefix("global_load_")])
        elif wait := re.search(r"vmcnt\((\d+)\)", instruction):
            loads = deque(deque(loads, maxlen=int(wait[1])))
        by_slot += [sum(loads)] * (MFMA_SLOTS if mnemonic.startswith("v_mfma") else 1)
    second_turn = by_slot[len(by_slot) // 2 :]
    return sum(second_turn) / len(second_turn)
