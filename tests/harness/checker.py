"""Promise 1's bounds, request by request, with a message that locates the fault."""

import itertools
import math

import torch

from harness.formats import as_bytes

RELATIVE_BOUND = 4e-3  # of the output's norm, on random inputs
GENERAL_BOUND = 8e-3  # of the norm of softmax(scores) @ abs(row[:R]), on any input
LSE_BOUND = 1e-2
FP32_BOUND = 1e-5
REQUESTS_SHOWN = 4


def ranges(numbers, most=6):
    """Sorted numbers as "0-3,8"."""
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda item: item[1] - item[0])]
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:most])
    return text + (f",..{numbers[-1]} ({len(numbers)} in all)" if len(runs) > most else "")


def _locate(mask):
    names = ("tokens", "heads", "columns")[: mask.ndim]
    along = [mask.movedim(axis, 0).flatten(1).any(1).nonzero().flatten().tolist() for axis in range(mask.ndim)]
    places = " ".join(f"{name} {ranges(found)}" for name, found in zip(names, along, strict=True))
    return f"{mask.sum()}/{mask.numel()} at {places}"


def _unwritten(tensor):
    return tensor.contiguous().view({2: torch.int16, 4: torch.int32}[tensor.element_size()]) == -1


def _faults(name, got, want, tolerance):
    unwritten, got = _unwritten(got), got.double()
    wrong = got.isfinite() & ~((got - want).abs() <= tolerance)
    kinds = {"unwritten (0xFF)": unwritten, "NaN": got.isnan() & ~unwritten, "inf": got.isinf() & (got != want)}
    lines = [f"{name} {kind}: {_locate(mask)}" for kind, mask in kinds.items() if mask.any()]
    if wrong.any():
        worst = torch.unravel_index((got - want).abs().masked_fill(~wrong, -1).argmax(), got.shape)
        at = [int(i) for i in worst]
        lines.append(f"{name} wrong: {_locate(wrong)}; worst {at} is {got[worst]:.5g}, not {want[worst]:.5g}")
    return lines


def _describe(out, lse, expected, bounds):
    bound, lse_bound = bounds
    typical = expected.out.square().mean(-1, keepdim=True).sqrt()
    lines = _faults("out", out, expected.out, 3 * bound * (typical + expected.out.abs()))
    got, want = out.double().flatten(), expected.out.flatten()
    if got.isfinite().all() and want.any():
        fit = got @ want / (want @ want)
        error, rest = (got - want).norm() / want.norm(), (got - fit * want).norm() / want.norm()
        lines.append(f"relative error {error:.2e}; out is {fit:.4g} x reference, with {rest:.2e} left")
    if lse is not None:
        lines += _faults("lse", lse, expected.lse, lse_bound) or ["lse right"]
    return lines


def check_result(out, lse, expected, owners, *, random=True, ignore=(), label=lambda request: "", context=lambda: ""):
    """Compares out [tokens, heads, R] and lse (or None) with `expected`. `owners` gives each token's request."""
    out, lse, owners = out.cpu(), None if lse is None else lse.cpu(), torch.as_tensor(owners, dtype=torch.int64)
    expected = type(expected)(*(part.cpu() for part in expected))
    assert out.shape == expected.out.shape
    requests = int(owners.max()) + 1 if len(owners) else 0

    def total(values):
        return torch.zeros(requests, dtype=torch.float64).index_add_(0, owners, values.flatten(1).sum(1).double())

    fp32 = out.dtype == torch.float32
    bound, lse_bound = (FP32_BOUND, FP32_BOUND) if fp32 else (RELATIVE_BOUND, LSE_BOUND)
    errors = out.double() - expected.out
    error = total(errors.square()).sqrt()
    good = error <= (FP32_BOUND if fp32 else GENERAL_BOUND) * total(expected.size.square()).sqrt()
    if random:
        good &= error <= bound * total(expected.out.square()).sqrt()
    good &= total((expected.lse == -math.inf) & (errors != 0).any(-1)) == 0
    if lse is not None:
        good &= total(~((lse == expected.lse) | ((lse - expected.lse).abs() <= lse_bound))) == 0
    good[list(ignore)] = True
    if good.all():
        return

    bad = (~good).nonzero().flatten().tolist()
    lines = [f"requests {ranges(bad)} of {requests} are wrong: {context()}"]
    for request in bad[:REQUESTS_SHOWN]:
        own = owners == request
        part = type(expected)(*(tensor[own] for tensor in expected))
        found = _describe(out[own], None if lse is None else lse[own], part, (bound, lse_bound))
        lines.append(f" #{request}{label(request)}: " + " | ".join(found))
    raise AssertionError("\n".join(lines))


def assert_same_bits(got, want, what="result"):
    """For tensors, or tuples of them."""
    if isinstance(got, tuple):
        for number, pair in enumerate(zip(got, want, strict=True)):
            assert_same_bits(*pair, f"{what}[{number}]")
        return
    assert (got.shape, got.dtype) == (want.shape, want.dtype), what
    if not torch.equal(as_bytes(got), as_bytes(want)):
        differs = (as_bytes(got) != as_bytes(want)).unflatten(-1, (got.shape[-1], -1)).any(-1).nonzero().cpu()
        first = tuple(differs[0].tolist())
        places = " x ".join(f"[{ranges(axis.unique().tolist())}]" for axis in differs.T)
        raise AssertionError(
            f"{what}: {len(differs)}/{got.numel()} differ, at {places}; {first} is {got[first]}, not {want[first]}"
        )
