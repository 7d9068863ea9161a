"""Small Triton kernels that prepare the arguments of latentkv's calls. PyTorch would take many launches."""
# Triton compiles annotations.
# ruff: noqa: ANN001, ANN201
# mypy: ignore-errors

from vllm.triton_utils import tl, triton


@triton.jit(do_not_specialize=["requests", "table_stride"])
def count_keys(
    starts,
    seq_lens,
    token_slots,
    block_table,
    table_stride,
    requests,
    capacity,
    key_lens,
    visible,
    key_slots,
    ratio: tl.constexpr,
    page_size: tl.constexpr,
    tile: tl.constexpr,
):
    """Where `ratio` tokens make one key: how many each request has and each token sees, and the slot that it writes.

    A program for each request, then one for each tile of the buffers, since a graph reads past the step's last token.
    """
    request = tl.program_id(0)
    if request < requests:
        end = tl.load(starts + request + 1)
        length = tl.load(seq_lens + request)
        tl.store(key_lens + request, length // ratio)
        for first in range(tl.load(starts + request), end, tile):
            token = first + tl.arange(0, tile)
            live = token < end
            seen = tl.maximum(length - (end - 1 - token), 0)
            tl.store(visible + token, seen // ratio, live)
            # A token with no slot is recomputed for its window alone, and its key is cached already.
            writes = (tl.load(token_slots + token, live, other=-1) >= 0) & (seen % ratio == 0) & (seen > 0)
            key = tl.maximum(seen // ratio - 1, 0)
            page = tl.load(block_table + request * table_stride + key // page_size, writes, other=0).to(tl.int64)
            tl.store(key_slots + token, tl.where(writes, page * page_size + key % page_size, -1), live)
    else:
        spare = (request - requests) * tile + tl.arange(0, tile)
        is_spare = (spare >= tl.load(starts + requests)) & (spare < capacity)
        tl.store(visible + spare, 0, is_spare)
        tl.store(key_slots + spare, -1, is_spare)


@triton.jit(do_not_specialize=["table_stride"])
def pool_keys(
    states,
    page_stride,
    state_stride,
    block_table,
    table_stride,
    requests,
    positions,
    key_slots,
    out,
    page_size: tl.constexpr,
    ratio: tl.constexpr,
    width: tl.constexpr,
):
    """V4's key of the group that a token ends: a mean, weighted by gates, over that group and the one before it.

    A token's state is two values and then two gates. The first of each is for the next group's key.
    """
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, width)
    key = tl.zeros((width,), tl.float32)
    if tl.load(key_slots + token) >= 0:
        age = tl.arange(0, 2 * ratio)[:, None]
        position = tl.load(positions + token) - age
        exists = position >= 0
        page = tl.load(block_table + tl.load(requests + token) * table_stride + position // page_size, exists, other=0)
        state = states + page.to(tl.int64) * page_stride + position % page_size * state_stride
        values = state + tl.where(age < ratio, width, 0) + column[None, :]
        gates = tl.load(values + 2 * width, exists, other=-float("inf"))
        weights = tl.exp(gates - tl.max(gates, 0)[None, :])
        key = tl.sum(weights * tl.load(values, exists, other=0.0), 0) / tl.sum(weights, 0)
    tl.store(out + token * width + column, key)


@triton.jit
def rotate_rows(
    rows,
    row_stride,
    out,
    positions,
    cos_sin,
    norm_weight,
    eps,
    ratio: tl.constexpr,
    width: tl.constexpr,
    rope: tl.constexpr,
):
    """An optional RMS norm, then RoPE on a row's last values, in adjacent pairs, at the start of the token's group."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, width)
    row = tl.load(rows + token * row_stride + column).to(tl.float32)
    if norm_weight is not None:
        row *= tl.rsqrt(tl.sum(row * row) / width + eps) * tl.load(norm_weight + column).to(tl.float32)
        row = row.to(out.dtype.element_ty).to(tl.float32)  # as the model's own code rounds it
    even, odd = tl.split(tl.reshape(row, (width // 2, 2)))
    pair = tl.arange(0, width // 2) - (width - rope) // 2
    angles = cos_sin + tl.load(positions + token) // ratio * ratio * rope + tl.maximum(pair, 0)
    cos = tl.load(angles, pair >= 0, other=1.0).to(tl.float32)
    sin = tl.load(angles + rope // 2, pair >= 0, other=0.0).to(tl.float32)
    tl.store(out + token * width + column, tl.interleave(even * cos - odd * sin, odd * cos + even * sin))


@triton.jit
def rank_blocks(scores, width, visible, maxima, block_counts, size: tl.constexpr, tile: tl.constexpr):
    """The best score in each block of `size` keys that a token sees. Its newest block ranks first."""
    token = tl.program_id(0).to(tl.int64)
    seen = tl.load(visible + token)
    count = tl.cdiv(seen, size)
    if tl.program_id(1) == 0:
        tl.store(block_counts + token, count)
    for first in range(tl.program_id(1) * tile, count, tl.num_programs(1) * tile):
        block = first + tl.arange(0, tile)
        key = block[:, None] * size + tl.arange(0, size)[None, :]
        best = tl.max(tl.load(scores + token * width + key, key < seen, other=-float("inf")), 1)
        best = tl.where(block == count - 1, float("inf"), best)
        tl.store(maxima + token * (width // size) + block, best, block < count)


@triton.jit
def pack_candidates(
    scores, width, visible, blocks, packed, packed_counts, listed: tl.constexpr, size: tl.constexpr, tile: tl.constexpr
):
    """The scores of the keys in a token's `listed` blocks, side by side."""
    token = tl.program_id(0).to(tl.int64)
    seen = tl.load(visible + token)
    count = tl.minimum(tl.cdiv(seen, size), listed) * size
    if tl.program_id(1) == 0:
        tl.store(packed_counts + token, count)
    column = tl.program_id(1) * tile + tl.arange(0, tile)
    block = tl.load(blocks + token * listed + column // size, column < count, other=-1)
    key = block * size + column % size
    score = tl.load(scores + token * width + key, (block >= 0) & (key < seen), other=-float("inf"))
    tl.store(packed + token * (listed * size) + column, score, column < count)


@triton.jit
def unpack_choices(chosen, visible, blocks, topk, listed: tl.constexpr, size: tl.constexpr, tile: tl.constexpr):
    """Turns columns of the packed scores into positions, in place."""
    token = tl.program_id(0).to(tl.int64)
    entry = tl.program_id(1) * tile + tl.arange(0, tile)
    column = tl.load(chosen + token * topk + entry, entry < topk, other=-1)
    block = tl.load(blocks + token * listed + column // size, column >= 0, other=-1)
    key = block * size + column % size
    is_key = (block >= 0) & (key < tl.load(visible + token))
    tl.store(chosen + token * topk + entry, tl.where(is_key, key, -1), entry < topk)
