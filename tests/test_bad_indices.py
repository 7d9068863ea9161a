"""Promise 6 for index values: the CPU raises; the GPU gives that request NaN, and the others their results."""

import pytest
import torch

from harness.cases import Case
from harness.spec import (
    Spec,
    named,
    runs_gpu_code,
)

pytestmark = [pytest.mark.small, pytest.mark.every_kernel]
LENGTHS = (40, 330, 17)
PAST_THE_CACHE = object()
INT32_MAX = 2**31 - 1

# Spec fields, then the tensor, where and what to write in it, and the requests that this spoils.
FAULTS = {
    "negative_page": ({}, "block_table", (1, 0), -1, [1]),
    "page_past_the_end": ({}, "block_table", (1, 11), PAST_THE_CACHE, [1]),
    "huge_last_page": ({}, "block_table", (2, 1), INT32_MAX, [2]),
    "page_past_32_bits": (dict(index_bits=64), "block_table", (0, 1), 2**32 + 1, [0]),
    "one_bad_token": (dict(page_size=1), "block_table", (1, 77), PAST_THE_CACHE, [1]),
    "bad_page_of_64": (dict(page_size=64), "block_table", (1, 5), -7, [1]),
    "length_past_the_table": (dict(spare_entries=0), "seq_lens", 1, 21 * 16 + 1, [1]),
    "huge_length": ({}, "seq_lens", 0, INT32_MAX, [0]),
    "length_past_32_bits": (dict(index_bits=64), "seq_lens", 1, 2**32 + 5, [1]),
    "length_of_only_high_bits": (dict(index_bits=64), "seq_lens", 1, 2**32, [1]),
    "negative_length": ({}, "seq_lens", 2, -1, [2]),
    "bad_kv_index": (dict(addressing="indices"), "kv_indices", 6, -2, [1]),
    "length_past_its_pages": (dict(addressing="indices", spare_entries=0), "seq_lens", 0, 49, [0]),
    "falling_indptr": (dict(addressing="indices"), "kv_indptr", 3, 2, [2]),
    "negative_indptr": (dict(addressing="indptr"), "kv_indptr", 0, -1, [0]),
    "indptr_past_the_indices": (dict(addressing="indices"), "kv_indptr", 3, INT32_MAX, [2]),
    "indptr_past_the_cache": (dict(addressing="indptr", page_size=1, seq_lens=False), "kv_indptr", 3, 9999, [2]),
    "indptr_spoils_both_sides": (dict(addressing="indptr", index_bits=64), "kv_indptr", 1, 2**62, [0, 1]),
    "visible_past_the_length": (dict(mask="visible"), "visible", (2, 0), 18, [2]),
    "negative_visible": (dict(mask="visible"), "visible", (1, 0), -1, [1]),
    "qo_indptr_past_q": (dict(q_len=(1, 2, 1)), "qo_indptr", 3, 5, [2]),
    "negative_qo_indptr": (dict(q_len=(1, 2, 1)), "qo_indptr", 0, -3, [0]),
}
kernels = named(
    {"bf16": dict(heads=8), "mxfp4": dict(format="mxfp4", heads=4), "fp8_wide": dict(format="fp8", heads=64)}
)


def assert_refused(case, name):
    case.poison_outputs()
    with pytest.raises(ValueError, match=name):
        case.launch(validate=runs_gpu_code(case.device))
    assert (case.out.buffer == 0xFF).all(), "the refused call wrote its output"


def assert_only_spoils(case, spoiled):
    # Ones, so that a row left unwritten passes neither for NaN nor for empty.
    case.out.tensor.fill_(1)
    case.lse.tensor.fill_(1)
    case.launch()
    out, lse = case.result()
    rows = torch.isin(torch.from_numpy(case.owners), torch.tensor(spoiled)).to(case.device)
    assert out[rows].isnan().all(), f"{out[rows].isnan().sum()} of {out[rows].numel()} spoiled values are NaN"
    assert lse[rows].isnan().all()
    case.check(out, lse, ignore=spoiled)


@kernels
@pytest.mark.parametrize("fault", FAULTS)
def test_bad_value(device, fault, changes):
    fields, name, place, value, spoiled = FAULTS[fault]
    case = Case(Spec(lengths=LENGTHS, page_size=16, **changes).but(**fields), device)
    tensor = case.arguments[name]
    good = tensor.clone()
    tensor[place] = case.pool.pages if value is PAST_THE_CACHE else value
    assert_refused(case, name)
    if runs_gpu_code(device):
        assert_only_spoils(case, spoiled)
    tensor.copy_(good)
    case.verify()


@pytest.mark.parametrize("index_bits", [32, 64])
def test_bad_lengths_among_many_empty_requests(device, index_bits):
    """A block then writes rows of zeros and rows of NaN in turn."""
    case = Case(Spec(lengths=((0,) * 149 + (70,)) * 4, heads=3, index_bits=index_bits), device)
    spoiled = [request for request in range(0, 600, 7) if request % 150 != 149]
    case.arguments["seq_lens"][spoiled] = -1
    assert_refused(case, "seq_lens")
    if runs_gpu_code(device):
        assert_only_spoils(case, spoiled)


@kernels
@pytest.mark.parametrize(
    "qo_indptr", [(0, 3, 1, 4), (4, 0, 4, 0), (INT32_MAX, -INT32_MAX, 2, 2), (0, 4, 0, 4)], ids=str
)
def test_falling_qo_indptr(device, qo_indptr, changes):
    """Requests then overlap, so no row has a right value. The call must stay in bounds and spare the next one."""
    case = Case(Spec(lengths=LENGTHS, q_len=(1, 2, 1), **changes), device)
    good, case.arguments["qo_indptr"] = case.arguments["qo_indptr"], case.indices(qo_indptr)
    assert_refused(case, "qo_indptr")
    if runs_gpu_code(device):
        case.launch()
        case.check_guards()
    case.arguments["qo_indptr"] = good
    case.verify()


@kernels
def test_max_q_len_is_only_a_hint(device, changes):
    Case(Spec(lengths=(70, 9), q_len=(1, 5), max_q_len=1, **changes), device).verify()
