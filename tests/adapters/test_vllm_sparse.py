"""The parts of the vLLM plug-in that stand between a sparse model's layers and latentkv's calls."""

from types import SimpleNamespace

import pytest
import torch

import latentkv as lkv
from vllm_tools import need_vllm, speculating

need_vllm("0.36")

PAGE, HEADS, TOPK = 16, 32, 128
CONTEXTS, QUERIES = (1301, 3, 2200, 0), (1, 1, 5, 0)  # two decodes, a prefill and a graph's padding
TOKENS = sum(QUERIES)


@pytest.fixture
def device(device):
    if (device == "cuda") != torch.cuda.is_available() or device not in ("cpu", "cuda"):
        pytest.skip("Triton's kernels run on vLLM's platform")
    torch.manual_seed(0)
    return device


def step_of(device, ratio, format):
    """A cache of keys, its metadata from our builder, and each token's request and position."""
    from latentkv.integrations.vllm import indexer

    pages = -(-max(CONTEXTS) // ratio // PAGE)
    table = torch.randperm(4 * pages, device=device).int().view(4, pages)
    starts = torch.tensor((0, *QUERIES)).cumsum(0).int()
    config = speculating(0)
    config.scheduler_config = SimpleNamespace(max_num_batched_tokens=16)
    spec = SimpleNamespace(tokens_per_state=ratio, num_states=PAGE)
    builder = indexer.CompressedKeysBuilder(spec, ["keys"], config, torch.device(device))
    step = SimpleNamespace(query_start_loc_cpu=starts, query_start_loc=starts.to(device), block_table_tensor=table)
    step.seq_lens, step.max_seq_len = torch.tensor(CONTEXTS, device=device).int(), max(CONTEXTS)
    step.num_actual_tokens, step.max_query_len = TOKENS, max(QUERIES)
    step.slot_mapping = torch.zeros(TOKENS, dtype=torch.int64, device=device)
    keys = lkv.quantize(torch.randn(4 * pages, PAGE, 128, device=device), format)
    tokens = [(i, end - back) for i, end in enumerate(CONTEXTS) for back in range(QUERIES[i], 0, -1)]
    return SimpleNamespace(prefix="keys", kv_cache=keys.data), builder.build(0, step), tokens


def slots_of(step, request, count):
    position = torch.arange(count, device=step.block_table.device)
    return step.block_table[request, position // PAGE] * PAGE + position % PAGE


def queries(device):
    return torch.randn(TOKENS, HEADS, 128, device=device).to(torch.float8_e4m3fn), torch.randn(TOKENS, HEADS).to(device)


def exact_scores(layer, step, request, count, q, weights):
    from latentkv.integrations.vllm import indexer

    keys = lkv.dequantize(indexer.keys_in(layer)).flatten(0, 1)[slots_of(step, request, count)]
    return weights.double() @ (q.double() @ keys.double().T).relu()


def best(scores, count):
    return set(scores.topk(min(count, int(scores.isfinite().sum()))).indices.tolist())


def in_a_step(**metadata):
    from vllm.forward_context import override_forward_context

    return override_forward_context(SimpleNamespace(attn_metadata=metadata, additional_kwargs={}))


@pytest.mark.parametrize("ratio", [1, 2, 4])
def test_a_token_sees_whole_groups_and_the_last_of_each_writes_its_key(device, ratio):
    _, step, tokens = step_of(device, ratio, "fp8_index")
    assert step.key_lens.tolist() == [length // ratio for length in CONTEXTS]
    assert step.visible.tolist() == [(position + 1) // ratio for _, position in tokens]
    slots = [int(slots_of(step, i, (at + 1) // ratio)[-1]) if (at + 1) % ratio == 0 else -1 for i, at in tokens]
    assert step.slot_mapping.tolist() == slots


@pytest.mark.parametrize(("format", "same_pages"), [("fp8_index", True), ("mxfp4_index", True), ("fp8_index", False)])
def test_the_best_keys_become_slots_of_the_rows(device, format, same_pages):
    from latentkv.integrations.vllm import indexer

    (layer, step, tokens), (q, weights) = step_of(device, 4, format), queries(device)
    rows = SimpleNamespace(block_table=step.block_table if same_pages else step.block_table + 1000)
    rows.req_id_per_token = torch.tensor([request for request, _ in tokens], device=device).int()
    lists = torch.empty(16, TOPK, dtype=torch.int32, device=device)
    with in_a_step(keys=step, rows=rows):
        indexer.select(layer, q, weights, lists, ["rows"])
        slots, counts = indexer.chosen_slots(lists, rows, PAGE, TOKENS, shared=False)
    for t, (request, position) in enumerate(tokens):
        seen = (position + 1) // 4
        chosen = best(exact_scores(layer, step, request, seen, q[t], weights[t]), TOPK)
        assert sorted(slots[t, : counts[t]].tolist()) == sorted(slots_of(rows, request, seen)[list(chosen)].tolist())


@pytest.mark.parametrize("score_bytes", [1 << 20, 3 * 4 * 3072], ids=["at_once", "three_tokens_at_a_time"])
def test_later_layers_choose_among_the_blocks_that_one_kept(device, monkeypatch, score_bytes):
    from latentkv.integrations.vllm import candidates

    monkeypatch.setattr(candidates, "_SCORE_BYTES", score_bytes)
    (layer, step, tokens), size, listed = step_of(device, 1, "mxfp4_index"), 4, 256
    op = SimpleNamespace(k_cache=layer, compress_ratio=1, candidate_block_size=size, topk_backend="torch")
    op.candidate_blocks, op.topk_indices_buffer = (torch.empty(16, n, device=device).int() for n in (listed, TOPK))
    kept = {}
    for op.candidate_write in (True, False):
        q, weights = queries(device)
        with in_a_step(keys=step):
            assert candidates.leave_out_keys(op)
            candidates.select(op, q, weights)
        for t, (request, position) in enumerate(tokens):
            scores = exact_scores(layer, step, request, position + 1, q[t], weights[t])
            if op.candidate_write:
                maxima = torch.stack([block.max() for block in scores.split(size)])
                maxima[-1] = 1e30
                kept[t] = best(maxima, listed)
            else:
                scores[[key for key in range(len(scores)) if key // size not in kept[t]]] = -torch.inf
            assert set(op.topk_indices_buffer[t].tolist()) - {-1} == best(scores, TOPK)


@pytest.mark.parametrize(("format", "width", "normalized"), [("nvfp4_ds_v41", 512, False), ("mxfp4_index", 128, True)])
def test_four_bit_rows_are_rotated_at_the_start_of_their_group(device, format, width, normalized):
    from latentkv.integrations.vllm import compressed

    rows, angles = torch.randn(3, width, device=device), 6 * torch.rand(9, 32, device=device)
    positions, slots = torch.tensor([[7, 4, 3], [20, -1, 1]], device=device)
    norm = SimpleNamespace(weight=torch.rand(width, device=device) + 1, variance_epsilon=1e-6)
    cache = lkv.quantize(torch.zeros(2, PAGE, width, device=device), format)
    rotary = SimpleNamespace(cos_sin_cache=torch.cat((angles.cos(), angles.sin()), 1))
    compressed.rotate_and_append(cache, rows, slots, positions, rotary, 2, norm if normalized else None)
    exact = torch.nn.functional.rms_norm(rows, [width], norm.weight, 1e-6) if normalized else rows
    torch.view_as_complex(exact[:, -64:].unflatten(1, (32, 2))).mul_((1j * angles[[6, 4, 2]]).exp())
    expected = torch.zeros(2 * PAGE, width, device=device)
    expected[[20, 1]] = lkv.dequantize(lkv.quantize(exact[[0, 2]], format))[:, 0].float()
    assert torch.equal(lkv.dequantize(cache).flatten(0, 1).float(), expected)


def test_a_key_of_v4_pools_its_group_and_the_one_before(device):
    from latentkv.integrations.vllm import kernels

    states, table = torch.randn(6, 4, 4, 128, device=device), torch.randperm(6, device=device).int().view(2, 3)
    requests, positions, slots = torch.tensor([[0, 1, 1], [3, 10, 11], [5, -1, 0]], device=device)
    out = torch.empty(3, 128, device=device)
    kernels.pool_keys[(3,)](states, 2048, 512, table, 3, requests, positions, slots, out, 4, 4, 128)
    first, before, last = (states[page] for page in (table[0, 0], table[1, 1], table[1, 2]))
    for found, pairs in ((out[0], first[:, 1::2]), (out[2], torch.cat((before[:, ::2], last[:, 1::2])))):
        torch.testing.assert_close(found, (pairs[:, 0] * pairs[:, 1].softmax(0)).sum(0))


def test_a_cached_prefix_is_read_from_any_position(device):
    from latentkv.integrations.vllm.four_bit import gather_context

    cache = lkv.quantize(torch.randn(12, PAGE, 576, device=device), "nvfp4_ds_mla")
    step = SimpleNamespace(block_table=torch.randperm(12, device=device).int().view(3, 4))
    starts, firsts = (torch.tensor(each, device=device).int() for each in ([0, 20, 20, 57], [5, 0, 16]))
    out = torch.empty(57, 576, dtype=torch.bfloat16, device=device)
    gather_context(cache.data, out, step.block_table, starts, 3, firsts)
    slots = torch.cat((slots_of(step, 0, 25)[5:], slots_of(step, 2, 53)[16:]))
    assert torch.equal(out, lkv.dequantize(cache).flatten(0, 1)[slots].bfloat16())
