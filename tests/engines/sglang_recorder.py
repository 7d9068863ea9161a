"""Logs each time that a layer of an SGLang engine attends, on any back end, eagerly or in a graph's replay."""

import pickle
from types import SimpleNamespace
from unittest import mock

import torch

import latentkv as lkv

PADDING_SLOT = 0


def record_attention(log):
    from sglang.srt.layers.attention.base_attn_backend import AttentionBackend

    forward, token_in_slot = AttentionBackend.forward, {}
    capture_end, replay = torch.cuda.CUDAGraph.capture_end, torch.cuda.CUDAGraph.replay
    captured = []

    def write(calls, replayed):
        with log.open("ab") as file:
            for call in calls:
                if record := describe(call, token_in_slot):
                    pickle.dump(record | dict(replayed=replayed), file)

    def logged_forward(backend, q, k, v, layer, forward_batch, *args, **kwargs):
        spies = {name: mock.Mock(wraps=getattr(lkv, name)) for name in ("append", "decode", "sparse_decode")}
        with mock.patch.multiple(lkv, **spies):
            out = forward(backend, q, k, v, layer, forward_batch, *args, **kwargs)
        call = copy_inputs(backend, layer, forward_batch, **spies)
        if torch.cuda.is_available() and torch.cuda.is_current_stream_capturing():
            captured.append(call)  # its copies are part of the graph, so each replay renews them
        else:
            write([call], replayed=False)
        return out

    def logged_capture_end(graph):
        capture_end(graph)
        graph.calls, captured[:] = list(captured), []

    def logged_replay(graph):
        replay(graph)
        write(graph.calls, replayed=True)

    AttentionBackend.forward = logged_forward
    torch.cuda.CUDAGraph.capture_end, torch.cuda.CUDAGraph.replay = logged_capture_end, logged_replay


def copy_inputs(backend, layer, batch, append, decode, sparse_decode):
    call = SimpleNamespace(mode=batch.forward_mode.name, layer=layer.layer_id, cache=None)
    call.tensors = dict(slots=batch.out_cache_loc.clone())
    if decode.called or sparse_decode.called:
        call.cache, rows, _ = append.call_args.args
        plan = decode.call_args.kwargs if decode.called else backend.forward_metadata._asdict()
        tensors = {name: plan[name] for name in ("block_table", "seq_lens", "qo_indptr")}
        tensors |= dict(rows=torch.cat(rows, -1) if isinstance(rows, tuple) else rows)
        tensors |= dict(ids=batch.input_ids, positions=batch.positions)
        tensors |= dict(req_to_token=backend.req_to_token_pool.req_to_token[batch.req_pool_indices])
        if sparse_decode.called:
            tensors |= dict(chosen=sparse_decode.call_args.args[2])
        call.tensors |= {name: tensor.clone() for name, tensor in tensors.items()}
    return call


def describe(call, token_in_slot):
    """Each query token must see just its request's slots, up to the position that the model gave it."""
    given = SimpleNamespace(**{name: tensor.cpu() for name, tensor in call.tensors.items()})
    live = given.slots != PADDING_SLOT
    if not live.any():  # a warm-up
        return None
    record = dict(mode=call.mode, layer=call.layer, cache=None)
    if call.cache is None:
        return record
    page_size, indptr = call.cache.page_size, given.qo_indptr.tolist()
    tokens = token_in_slot.setdefault(call.cache.data.data_ptr(), {})
    tokens.update(zip(given.slots.tolist(), given.ids.tolist(), strict=False))  # a prefill's graph pads its ids
    wrong, choices = len(given.rows) - indptr[-1], {}
    for request, theirs in enumerate(given.req_to_token):
        ours = (given.block_table[request, :, None] * page_size + torch.arange(page_size)).flatten().tolist()
        for token in range(indptr[request], indptr[request + 1]):
            if live[token]:
                seen = ours[: given.seq_lens[request] - (indptr[request + 1] - 1 - token)]
                wrong += seen != theirs[: given.positions[token] + 1].tolist() or seen[-1] != given.slots[token]
                if "chosen" in call.tensors:
                    chosen = {slot for slot in given.chosen[token].tolist() if slot >= 0}
                    wrong += not chosen or not chosen <= set(seen)
                    prefix = tuple(tokens.get(slot) for slot in seen)
                    choices[prefix] = [position for position, slot in enumerate(seen) if slot in chosen]
    return record | dict(
        cache=(call.cache.format, page_size),
        rows=given.rows[live].float().numpy(),
        q_lens=given.qo_indptr.diff().tolist(),
        misplanned=int(wrong),
        choices=choices,
    )
