"""The attention layers of DeepSeek V4, V4.1 and Kimi Linear in float32, from a vLLM layer's weights and inputs.

Nothing is paged or cached. Rows and keys are rounded as the engine's caches round them. So is each projection, to
bfloat16, or else many values would fall on the other side of a 4-bit code's boundary.
"""

import torch

import latentkv as lkv
from float32_model import as_fp8

FORMATS = {584: "fp8_ds_v4", 528: "fp8_ds_v41", 288: "nvfp4_ds_v41", 352: "nvfp4_ds_mla"}
FORMATS |= {132: "fp8_index", 68: "mxfp4_index"}
ROPE = 64


def bf16(values):
    return values.bfloat16().float()


def project(x, linear):
    return bf16(x @ linear.weight.float().T)


def normalize(x, norm):
    return x * (x.square().mean(-1, keepdim=True) + norm.variance_epsilon).rsqrt() * norm.weight.float()


def rotate(x, layer, positions, direction=1):
    cos, sin = layer.rotary_emb.cos_sin_cache[positions].float().view(len(x), *[1] * (x.ndim - 2), ROPE).chunk(2, -1)
    turned = torch.view_as_complex(x[..., -ROPE:].unflatten(-1, (-1, 2)).contiguous()) * (cos + 1j * direction * sin)
    return torch.cat((x[..., :-ROPE], torch.view_as_real(turned).flatten(-2)), -1)


def as_stored(rows, cache):
    if cache.dtype == torch.bfloat16 or len(rows) == 0:
        return bf16(rows)
    return lkv.dequantize(lkv.quantize(bf16(rows).cpu(), FORMATS[cache.shape[-1]]))[:, 0].to(rows.device)


def pool(x, compressor):
    """One normalized row for each whole group of tokens, weighted by learned gates."""
    ratio, width = compressor.compress_ratio, compressor.head_dim
    projected = (x[: len(x) // ratio * ratio] @ compressor.fused_wkv_wgate.weight.float().T).unflatten(0, (-1, ratio))
    if ratio == 1:
        return normalize(projected[:, 0], compressor.norm)
    values, gates = projected.chunk(2, -1)
    gates = gates + getattr(compressor, "ape", 0)

    def with_previous_group(both, before_the_first):
        previous = both[..., :width].roll(1, 0)
        previous[:1] = before_the_first
        return torch.cat((previous, both[..., width:]), 1)

    if values.shape[-1] > width:
        values, gates = with_previous_group(values, 0), with_previous_group(gates, -torch.inf)
    pooled = (values * gates.softmax(1)).sum(1)
    if type(compressor).__name__ == "FourBitKeysCompressor":  # which rounds where the model's own code does
        return bf16(normalize(bf16(pooled), compressor.norm))
    return normalize(pooled, compressor.norm)


def best(scores, count):
    chosen = torch.zeros_like(scores, dtype=torch.bool)
    return chosen.scatter(1, scores.topk(min(count, scores.shape[1])).indices, True) & (scores > -torch.inf)


def choose(layer, x, q_latent, tokens, visible, shared):
    indexer = layer.indexer
    q = bf16(rotate(project(q_latent, indexer.wq_b).unflatten(1, (indexer.n_head, -1)), layer, tokens))
    scores = torch.einsum("th,thk->tk", project(x, indexer.weights_proj), (as_fp8(q) @ shared["keys"].T).relu())
    scores = scores.masked_fill(~visible, -torch.inf)
    source = getattr(layer, "candidate_source_layer", -1)
    if source >= 0 and layer.layer_id == source:
        size = layer.candidate_block_size
        padded = torch.nn.functional.pad(scores, (0, -scores.shape[1] % size), value=-torch.inf)
        maxima = padded.unflatten(1, (-1, size)).amax(-1)
        maxima[range(len(tokens)), (visible.sum(1) - 1) // size] = torch.inf
        shared["candidates"] = best(maxima, layer.candidate_topk_blocks).repeat_interleave(size, 1)
    elif "candidates" in shared:
        scores = scores.masked_fill(~shared["candidates"][:, : scores.shape[1]], -torch.inf)
    return best(scores, indexer.topk_tokens)


def compress(layer, x, shared):
    is_v41, latent = hasattr(layer, "is_kv_source"), pool(x, layer.compressor)
    starts = torch.arange(len(latent), device=x.device) * layer.compress_ratio
    latent = bf16(latent) if is_v41 else latent
    shared["rows"] = as_stored(rotate(latent, layer, starts), layer.kv_cache)
    if indexer := layer.indexer:
        keys = bf16(normalize(project(latent, indexer.wk), indexer.k_norm)) if is_v41 else pool(x, indexer.compressor)
        shared["keys"] = as_stored(rotate(keys, layer, starts), indexer.k_cache.kv_cache)


def deepseek(layer, x, tokens, shared):
    """The outputs at `tokens`, given a request's inputs. `shared` carries what V4.1's layers take from earlier ones."""
    is_v41, everywhere = hasattr(layer, "is_kv_source"), torch.arange(len(x), device=x.device)
    q_latent, kv = project(x, layer.fused_wqa_wkv).split([layer.q_lora_rank, layer.head_dim], -1)
    q_latent = bf16(normalize(q_latent[tokens], layer.q_norm))
    q = project(q_latent, layer.wq_b).unflatten(1, (-1, layer.head_dim))
    if not is_v41:
        q = q * (q.square().mean(-1, keepdim=True) + layer.eps).rsqrt()
    rows = rotate(bf16(normalize(kv, layer.kv_norm)), layer, everywhere)
    rows, age = as_stored(rows, layer.swa_cache_layer.kv_cache), tokens[:, None] - everywhere
    seen = (age >= 0) & (age < layer.window_size)
    if layer.compressor is not None:
        compress(layer, x, shared)
    if layer.compressor is not None or (is_v41 and layer.compress_ratio > 0):
        visible = everywhere[: len(shared["rows"])] < (tokens[:, None] + 1) // layer.compress_ratio
        if layer.indexer is not None:
            shared["chosen"] = choose(layer, x[tokens], q_latent, tokens, visible, shared)
        rows = torch.cat((rows, shared["rows"]))
        seen = torch.cat((seen, shared["chosen"] if is_v41 or layer.indexer is not None else visible), 1)
    scores = (layer.scale * rotate(q, layer, tokens) @ rows.T).masked_fill(~seen[:, None], -torch.inf)
    sink = layer.attn_sink[: q.shape[1], None].expand(len(q), -1, -1)
    out = rotate(torch.cat((scores, sink), -1).softmax(-1)[..., :-1] @ rows, layer, tokens, -1)
    groups = layer.wo_a.weight.float().unflatten(0, (layer.n_groups, -1))
    return project(torch.einsum("tgi,goi->tgo", out.view(len(q), layer.n_groups, -1), groups).flatten(1), layer.wo_b)


def kimi(layer, x, tokens, shared):
    latent, rest = project(x, layer.kv_a_proj_with_mqa).split([layer.kv_lora_rank, ROPE], -1)
    rows = torch.cat((layer.kv_a_layernorm(latent.bfloat16()), rest), -1)  # vLLM's norm rounds twice
    rows = as_stored(rows, layer.kv_cache)
    q = project(x[tokens], layer.q_proj).unflatten(1, (layer.num_heads, -1))
    expanded = (rows[:, :-ROPE] @ layer.kv_b_proj.weight.float().T).unflatten(1, (layer.num_heads, -1))
    keys, values = expanded.split([layer.qk_nope_head_dim, layer.v_head_dim], -1)
    scores = torch.einsum("thd,khd->thk", q[..., :-ROPE], keys) + q[..., -ROPE:] @ rows[:, -ROPE:].T
    unseen = tokens[:, None, None] < torch.arange(len(x), device=x.device)
    weights = (layer.scale * scores).masked_fill(unseen, -torch.inf).softmax(-1)
    return project(torch.einsum("thk,khd->thd", weights, values).flatten(1), layer.o_proj)
