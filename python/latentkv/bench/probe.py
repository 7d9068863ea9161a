"""What the machine says: the time to only read a call's bytes, the CPU's multiply-add peak, and memory in use."""

import ctypes
import functools
import re
import time
from collections.abc import Callable
from pathlib import Path

import torch

import latentkv
from latentkv._native import library_dir
from latentkv.bench.clock import Clock

# Each set's CPUs have those before it too.
INSTRUCTION_SETS = ("baseline", "avx2", "avx512", "avx512_bf16", "amx")
# Samples are shorter than a time slice, so that other processes can't lower the peak and flatter our share of it.
_PEAK_SECONDS = 0.001
_PEAK_SAMPLES = 200


@functools.cache
def library() -> ctypes.CDLL:
    probe = ctypes.CDLL(str(Path(library_dir(), "liblatentkv_probe.so")))
    probe.lkv_probe_cpu_read.argtypes = (ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    probe.lkv_probe_cpu_read.restype = ctypes.c_uint64
    probe.lkv_probe_cpu_multiply_add.argtypes = (ctypes.c_char_p, ctypes.c_int64, ctypes.c_int)
    probe.lkv_probe_cpu_multiply_add.restype = ctypes.c_double
    for name in ("lkv_probe_cuda_read", "lkv_probe_hip_read"):
        if read := getattr(probe, name, None):
            read.argtypes = (*probe.lkv_probe_cpu_read.argtypes, ctypes.c_void_p)
            read.restype = ctypes.c_char_p
    return probe


class Floor:
    """Times the fastest kernel that only reads some number of bytes, from memory as cold as a decode finds."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._pool = torch.empty(0, dtype=torch.int64, device=clock.device)
        self._known: dict[tuple[int, int], float] = {}

    def time_us(self, nbytes: int) -> float:
        nbytes = max(512, nbytes // 512 * 512)
        on_gpu = self._clock.kind != "cpu"
        key = (nbytes, latentkv.threads())
        if key not in self._known:
            read: Callable[[int, int, int], None] = self._read_on_gpu if on_gpu else self._read_on_cpu
            variants = getattr(library(), f"lkv_probe_{self._clock.kind}_read_variants")()
            buffers = [buffer.data_ptr() for buffer in self._buffers(nbytes)]
            self._known[key] = min(
                self._clock.time_us([functools.partial(read, variant, buffer, nbytes) for buffer in buffers])
                for variant in range(variants)
            )
        return self._known[key]

    def copy_us(self, nbytes: int) -> float:
        """The faster of a memcpy and a kernel that read half of `nbytes` and write the other half."""
        halves = self._buffers(max(1024, nbytes // 1024 * 1024)).view(torch.int32).unflatten(1, (2, -1))
        pairs = [pair.unbind() for pair in halves]
        memcpys = [functools.partial(target.copy_, source) for source, target in pairs]
        kernels = [functools.partial(torch.bitwise_not, source, out=target) for source, target in pairs]
        return min(self._clock.time_us(memcpys), self._clock.time_us(kernels))

    def _buffers(self, nbytes: int) -> torch.Tensor:
        """[copies, nbytes / 8]"""
        total = self._clock.copies(nbytes) * nbytes
        if self._pool.nbytes < total:
            # Random, since memory that holds only zeros can be faster to read.
            self._pool = self._pool.new_empty((total + (16 << 20)) // 8).random_()
        return self._pool[: total // 8].view(-1, nbytes // 8)

    def _read_on_cpu(self, variant: int, address: int, nbytes: int) -> None:
        library().lkv_probe_cpu_read(variant, address, nbytes, latentkv.threads())

    @functools.cached_property
    def _multiprocessors(self) -> int:
        return int(torch.cuda.get_device_properties(self._clock.device).multi_processor_count)

    def _read_on_gpu(self, variant: int, address: int, nbytes: int) -> None:
        stream = torch.cuda.current_stream(self._clock.device).cuda_stream
        read = getattr(library(), f"lkv_probe_{self._clock.kind}_read")
        failure = read(variant, address, nbytes, self._multiprocessors, stream)
        if failure:
            raise RuntimeError(f"the read kernel was not launched: {failure.decode()}")


def _sample_gflops(instruction_set: str, rounds: int, threads: int) -> tuple[float, float]:
    start = time.perf_counter()
    operations = library().lkv_probe_cpu_multiply_add(instruction_set.encode(), rounds, threads)
    seconds = time.perf_counter() - start
    return operations / seconds / 1e9, seconds


@functools.cache
def peak_gflops(threads: int) -> dict[str, float]:
    """The best multiply-add rate seen in each instruction set that this CPU has."""
    peaks = {}
    for name in INSTRUCTION_SETS:
        rounds = 10_000
        rate, seconds = min((_sample_gflops(name, rounds, threads) for _ in range(3)), key=lambda sample: sample[1])
        if rate:
            rounds = max(rounds, int(rounds * _PEAK_SECONDS / seconds))
            peaks[name] = max(_sample_gflops(name, rounds, threads)[0] for _ in range(_PEAK_SAMPLES))
    return peaks


def usable_peak_gflops(instruction_set: str, threads: int) -> float:
    """The highest peak among a set and the older ones, since a kernel may use any of them."""
    usable = INSTRUCTION_SETS[: INSTRUCTION_SETS.index(instruction_set) + 1]
    return max(peak_gflops(threads).get(name, 0) for name in usable)


def instruction_set_of(kernel: str) -> str:
    """The probe's name for the instruction set in a CPU kernel's name."""
    letters = "".join(filter(str.isalnum, kernel.lower()))
    return next((name for name in reversed(INSTRUCTION_SETS) if name.replace("_", "") in letters), "baseline")


def reset_peak_memory() -> None:
    # Free memory that the allocator has kept would hide a new allocation, so it goes back first.
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5", encoding="ascii")


def peak_memory_mib() -> float:
    """The most that this process has had resident since `reset_peak_memory`."""
    peak = re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes())
    if peak is None:
        raise OSError("/proc/self/status has no VmHWM")
    return int(peak[1]) / 1024
