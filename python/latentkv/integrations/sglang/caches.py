"""SGLang's pool as a `Cache` for each layer, once the model's layers and the library are known to suit each other."""

from typing import Any

import torch
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool, MLATokenToKVPool, MLATokenToKVPoolFP4
from sglang.srt.models.deepseek_v2 import DeepseekV2AttentionMLA

import latentkv as lkv
from latentkv.integrations.sglang.arguments import check_model
from latentkv.integrations.sglang.names import NAME

# A subclass may keep other bytes in the same buffers, so a pool's class must be one of these exactly.
_FORMATS = {
    (MLATokenToKVPool, torch.bfloat16): "bf16",
    (MLATokenToKVPool, torch.float16): "fp16",
    (MLATokenToKVPool, torch.float8_e4m3fn): "fp8",
    (MLATokenToKVPool, torch.float8_e4m3fnuz): "fp8_fnuz",
    (MLATokenToKVPoolFP4, torch.float4_e2m1fn_x2): "mxfp4_block16",
    (DSATokenToKVPool, torch.bfloat16): "bf16",
    (DSATokenToKVPool, torch.float8_e4m3fn): "fp8",
}
_PLAIN_LAYER = {"logit_cap": 0, "sliding_window_size": -1, "attn_type": AttentionType.DECODER}
_PLAIN_INDEXER = {
    "num_init_tokens": 0,
    "num_local_tokens": 0,
    "linear_gate": None,
    "ssmax_scaling_s": None,
    "skip_rope": False,
}


def caches_of(runner: Any) -> list[lkv.Cache]:
    """In the order of the pool's layers. Nothing is copied."""
    remedy = _remedy(runner)
    check_model(runner.model_config, remedy)
    pool = runner.token_to_kv_pool
    format = _FORMATS.get((type(pool), pool.dtype))
    if format is None:
        raise ValueError(
            f"SGLang's cache is a {type(pool).__name__} of {pool.dtype}; latentkv reads an MLATokenToKVPool of bf16, "
            f"fp16 or fp8_e4m3, an MLATokenToKVPoolFP4, or a DSATokenToKVPool of bf16 or fp8_e4m3. {remedy}"
        )
    if pool.dsa_kv_cache_store_fp8:
        format = "fp8_ds_mla"
    layers = _attention_layers(runner.model, remedy)
    for layer in layers:
        _check_plain(layer, _PLAIN_LAYER, "plain causal attention", remedy)
        if format.startswith("fp8") and runner.prefill_attention_backend_str != NAME:
            _check_unscaled(layer)
    try:
        caches = [_wrap(pool, index, format) for index in range(pool.layer_num)]
        _ask_for_kernel(caches[0], layers[0].tp_q_head_num, runner.dtype, pool.use_dsa)
    except (NotImplementedError, TypeError, ValueError) as error:
        raise ValueError(
            f"latentkv can't serve --kv-cache-dtype {runner.kv_cache_dtype_str} to a {runner.dtype} model on "
            f"{runner.device}: {error}. With --dtype bfloat16, it serves auto and fp8_e4m3 for rows of 512 + 64."
        ) from error
    return caches


def indexers_of(runner: Any) -> list[tuple[Any, lkv.Cache]]:
    """Each indexer of a sparse model, with its keys. A layer that shares an earlier one's choice has neither."""
    pool, found = runner.token_to_kv_pool, []
    for module in runner.model.modules():
        if isinstance(module, Indexer):
            _check_plain(module, _PLAIN_INDEXER, "DeepSeek V3.2's indexer", _remedy(runner))
            pages = pool.get_index_k_with_scale_buffer(module.layer_id)
            found.append((module, lkv.Cache(pages.view(len(pages), pool.page_size, -1), "fp8_index")))
    return found


def _remedy(runner: Any) -> str:
    flag = "--speculative-draft-attention-backend" if runner.is_draft_worker else "--attention-backend"
    return f"Name one of SGLang's own back ends with {flag}."


def _attention_layers(model: torch.nn.Module, remedy: str) -> list[Any]:
    """Other modules, subclasses among them, may expand the keys for each head or have sinks that they don't pass on."""
    layers = []
    for module in model.modules():
        own = [child for child in module.children() if isinstance(child, RadixAttention)]
        if own and type(module) is not DeepseekV2AttentionMLA:
            raise ValueError(
                f"The model attends in a {type(module).__name__}; latentkv serves SGLang's DeepseekV2AttentionMLA, as "
                f"in DeepSeek V2 to V3.2, GLM-5 and Kimi K2. {remedy}"
            )
        layers += own
    return layers


def _wrap(pool: Any, index: int, format: str) -> lkv.Cache:
    def paged(rows: torch.Tensor) -> torch.Tensor:
        pages = len(rows) // pool.page_size
        return rows[: pages * pool.page_size].view(pages, pool.page_size, -1)

    scale: torch.Tensor | float | None = None
    if format == "mxfp4_block16":
        scale = paged(pool.kv_scale_buffer[index])
    elif format in ("fp8", "fp8_fnuz"):
        scale = 1.0  # SGLang's pool casts rows to fp8 as they are, whatever the checkpoint's k_scale
    return lkv.Cache(paged(pool.kv_buffer[index]), format, scale, latent_dim=pool.kv_lora_rank)


def _check_plain(module: Any, plain: dict[str, Any], served: str, remedy: str) -> None:
    for name, expected in plain.items():
        if (value := getattr(module, name)) != expected:
            raise ValueError(f"Layer {module.layer_id}'s {name} is {value}; latentkv serves {served}. {remedy}")


def _check_unscaled(layer: Any) -> None:
    if layer.k_scale_float not in (None, 1.0):
        raise ValueError(
            f"Layer {layer.layer_id}'s k_scale is {layer.k_scale_float}, and only some of SGLang's prefills divide the "
            "rows that they write by it. Use --prefill-attention-backend latentkv, or --kv-cache-dtype bf16."
        )


def _ask_for_kernel(cache: lkv.Cache, heads: int, dtype: torch.dtype, sparse: bool) -> None:
    """Raises now, and not in the first request, if this device has no kernel for these rows."""
    device = cache.data.device
    q = torch.empty(1, heads, cache.latent_dim + cache.rope_dim, dtype=dtype, device=device)
    zeros = torch.zeros(2, dtype=torch.int32, device=device)
    if sparse:
        lkv.explain(q, cache, sm_scale=1.0, indices=zeros[None])
    else:
        lkv.explain(q, cache, sm_scale=1.0, kv_indptr=zeros)
