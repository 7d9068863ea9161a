"""Show the devices and instruction sets, and which kernel a call would take and why."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

import latentkv as lkv
from latentkv.bench.cases import Case, equal_lengths
from latentkv.bench.suites import HEADLINE_FORMATS
from latentkv.cli import options as shared
from latentkv.verify.arrays import query_dtype, to_device


def add_options(parser: argparse.ArgumentParser) -> None:
    shared.add_device(parser, "each")
    parser.add_argument("--json", action="store_true", help="print JSON")
    call = parser.add_argument_group("the call to explain")
    call.add_argument("--shape", type=shared.shape, default=(32, 8192), metavar="BxL", help="(default: 32x8192)")
    shared.add_format(call, HEADLINE_FORMATS)
    shared.add_call(call)


def _explain(case: Case, device: str) -> dict[str, Any]:
    """The choice depends on shapes alone, so the cache has one page and no tensor is filled."""
    call = {"device": device, "format": case.format, "case": case.name}
    rows = to_device(np.zeros((1, case.page_size, case.width), np.float32), device)
    q = to_device(np.zeros((case.batch, case.q_len, case.heads, case.width), query_dtype(case.format)), device)
    shapes: dict[str, tuple[int, ...]] = {"block_table": (case.batch, case.page_counts[0]), "seq_lens": (case.batch,)}
    if case.topk is not None:
        shapes = {"indices": (case.batch, case.q_len, case.topk)}
    arguments = {name: to_device(np.zeros(shape, np.int32), device) for name, shape in shapes.items()}
    arguments.update(sm_scale=case.sm_scale, batch_invariant=case.batch_invariant)
    try:
        cache = lkv.quantize(rows, case.format, latent_dim=case.latent_dim)
        choice = lkv.explain(q, cache, **arguments)
        workspace = lkv.workspace_size(q, cache, **arguments)
    except (NotImplementedError, TypeError, ValueError) as refusal:
        return {**call, "kernel": None, "reason": str(refusal)}
    return {**call, "kernel": choice.kernel, "reason": choice.reason, "workspace_bytes": workspace}


def _outline(fields: dict[str, Any], indent: str = "") -> Iterator[str]:
    for key, value in fields.items():
        label = f"{indent}{key.replace('_', ' ')}:"
        items = value if isinstance(value, list) else [value]
        if isinstance(value, dict):
            yield label
            yield from _outline(value, indent + "  ")
        elif items and all(isinstance(item, dict) for item in items):
            yield label
            yield from (f"{indent}  - {', '.join(_outline(item))}" for item in items)
        else:
            yield f"{label} {', '.join(str(item) for item in items if item is not None) or 'none'}"


def run(options: argparse.Namespace) -> int:
    devices = shared.devices(options)
    unusable = {device: reason for device in devices if (reason := shared.why_unusable(device))}
    cases = [Case.of(equal_lengths(*options.shape), format, **shared.call_fields(options)) for format in options.format]
    calls = [_explain(case, device) for device in devices if device not in unusable for case in cases]
    system = lkv.system_info()
    if options.json:
        print(json.dumps({"system": system, "calls": calls, "not_explained": unusable}, indent=1))
        return 0

    print(*_outline(system), sep="\n")
    print(f"\nA call of {cases[0].name}, at {cases[0].heads} heads:")
    for call in calls:
        choice = (
            f"{call['kernel']}, workspace {call['workspace_bytes'] / 2**20:.1f} MiB" if call["kernel"] else "refused"
        )
        print(f"  {call['device']} {call['format']}: {choice}\n    {call['reason']}")
    for device, reason in unusable.items():
        print(f"  {device}: not explained, since {reason}")
    return 0
