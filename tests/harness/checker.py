"""Promise 1's bounds, request by request, with a message that locates the fault."""

import itertools
import math

import torch

from harness.formats import as_bytes

RELATIVE_BOUND = 4e-3  # of the output's norm, on random inputs
GENERAL_BOUND = 8e-3  # of the norm of softmax(scores) @ abs(row[:R]), on any input
LSE_BOUND = 1e-2
FP32_BOUND = 1e-5
UNDERFLOW = {torch.float16: 2.0**-25, torch.bfloat16: 2.0**-126, torch.float32: 2.0**-126}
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
        lines.append(f"{name} wrong: {_locate(wrong)}; worst {at} is {got[worst]:.8g}, not {want[worst]:.8g}")
    return lines


def _describe(out, lse, expected, bounds):
    bound, _, lse_bound = bounds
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


def _good_requests(out, lse, expected, owners, random, bounds):
    """Sums over each token where the tensors are, and over each request on the host."""
    bound, general_bound, lse_bound = bounds
    errors = (expected.out - out).norm(dim=-1)
    misses = (expected.lse == -math.inf) & (errors != 0)
    if lse is not None:
        misses |= ~((lse == expected.lse) | ((lse - expected.lse).abs() <= lse_bound))
    # A sink can take an output below what its type holds.
    underflow = torch.full_like(errors, UNDERFLOW[out.dtype] * math.sqrt(out.shape[-1]))
    by_row = torch.stack([errors, expected.out.norm(dim=-1), expected.size, underflow, misses.double()])
    by_request = torch.zeros(len(by_row), int(owners.max()) + 1, dtype=torch.float64)
    error, norm, size, floor, missed = by_request.index_add_(1, owners, by_row.square().sum(-1).cpu()).sqrt()
    allowed = torch.minimum(general_bound * size, bound * norm) if random else general_bound * size
    return (error <= torch.maximum(allowed, floor)) & (missed == 0)


def check_result(out, lse, expected, owners, *, random=True, ignore=(), label=lambda request: "", context=lambda: ""):
    """Compares out [tokens, heads, R] and lse (or None) with `expected`. `owners` gives each token's request."""
    assert out.shape == expected.out.shape
    if not len(owners):
        return
    owners = torch.as_tensor(owners, dtype=torch.int64)
    bounds = (FP32_BOUND,) * 3 if out.dtype == torch.float32 else (RELATIVE_BOUND, GENERAL_BOUND, LSE_BOUND)
    good = _good_requests(out, lse, expected, owners, random, bounds)
    good[list(ignore)] = True
    if good.all():
        return

    bad = (~good).nonzero().flatten().tolist()
    lines = [f"requests {ranges(bad)} of {len(good)} are wrong: {context()}"]
    for request in bad[:REQUESTS_SHOWN]:
        own = (owners == request).to(out.device)
        part = type(expected)(*(tensor[own].cpu() for tensor in expected))
        found = _describe(out[own].cpu(), None if lse is None else lse[own].cpu(), part, bounds)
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
