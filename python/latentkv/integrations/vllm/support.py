"""What latentkv serves in vLLM. All else is refused as a worker starts, by name and with what would work."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
import vllm
from packaging.version import Version
from vllm import envs
from vllm.platforms import current_platform

from latentkv.integrations.vllm import private

FOUR_BIT = "nvfp4_ds_mla"
FP8_CACHES = ("fp8", "fp8_e4m3")
_UNPACKED_CACHES = ("auto", "float16", "bfloat16", *FP8_CACHES)
DENSE_CACHES = (*_UNPACKED_CACHES, FOUR_BIT)

_KIMI_WITH_OWN_LAYER = ("KimiLinearForCausalLM", "KimiK3ForConditionalGeneration")
_SPARSE_GPUS = (9, 10)  # Hopper and Blackwell. Elsewhere vLLM builds these models from other layers
_SPARSE_SINCE = "0.36"


class _Sparse(NamedTuple):
    serve: Callable[[], None]
    caches: tuple[str, ...]
    index_keys: tuple[str, ...]  # where the indexer is ours


_V32 = _Sparse(private.serve_v32, ("auto", "bfloat16", *FP8_CACHES, "fp8_ds_mla", FOUR_BIT), ("auto", "fp8"))
_V4 = _Sparse(private.serve_v4, ("auto", *FP8_CACHES, "fp8_ds_mla"), ("auto", "fp8", "mxfp4"))
_V41 = _Sparse(private.serve_v41, (*_V4.caches, FOUR_BIT), _V4.index_keys)
_SPARSE = {
    "DeepseekV32ForCausalLM": _V32,
    "GlmMoeDsaForCausalLM": _V32,
    "DeepseekV4ForCausalLM": _V4,
    "DeepseekV4ForConditionalGeneration": _V4,
    "DeepseekV41ForCausalLM": _V41,
}


def prepare(config: Any) -> None:
    """Checks an engine that asks for latentkv, and has its model take our layers."""
    model, cache = config.model_config, config.cache_config
    sparse = _SPARSE.get(model.architecture)
    if not model.use_mla or (sparse is None and getattr(model.hf_text_config, "index_topk", None)):
        raise _other_model(model)
    _require(config, "--kv-cache-dtype", cache.cache_dtype, sparse.caches if sparse else DENSE_CACHES)
    if isinstance(config.additional_config, dict):  # the others bring their own attention
        _require(config, "decode_backend", config.additional_config.get("decode_backend", "auto"), ["auto"])
    if sparse or cache.cache_dtype == FOUR_BIT:
        _require_release(model.architecture if sparse else f"--kv-cache-dtype {FOUR_BIT}")
    if sparse:
        _check_sparse(config, sparse)
        if cache.cache_dtype in FP8_CACHES:
            cache.cache_dtype = "fp8_ds_mla"  # as with FlashMLA
        if owns_indexer():
            config.attention_config.indexer_sparse_logits = False  # which would choose a scorer of vLLM's
        sparse.serve()
    elif cache.cache_dtype == FOUR_BIT and model.architecture in _KIMI_WITH_OWN_LAYER:
        # Across ranks that layer sends fp8 queries.
        _require(config, "--decode-context-parallel-size", config.parallel_config.decode_context_parallel_size, [1])
        if current_platform.is_rocm():
            _require(config, "--kv-cache-dtype", cache.cache_dtype, _UNPACKED_CACHES)
        private.serve_four_bit_kimi()


def owns_indexer() -> bool:
    """Whether vLLM writes index keys in our formats. On Blackwell their scales are e8m0, and its own indexer stays."""
    from vllm.utils.deep_gemm import mqa_logits_use_mx_scales

    return not mqa_logits_use_mx_scales() and not current_platform.is_rocm()


def check_layers(config: Any) -> None:
    """Some models ignore the choice of a back end, or write their cache past it. Only their layers tell."""
    from vllm.model_executor.layers.attention import MLAAttention

    layers = config.compilation_config.static_forward_context.values()
    latent = [layer for layer in layers if hasattr(layer, "get_attn_backend") and layer.get_attn_backend().is_mla()]
    ours = [layer for layer in latent if _is_our_class(layer) or _is_our_class(getattr(layer, "impl", None))]
    if latent and not ours:
        raise _other_model(config.model_config)
    for layer in ours:
        if not _is_our_class(layer) and not isinstance(layer, MLAAttention):
            _require(config, "--kv-cache-dtype", layer.kv_cache_dtype, _UNPACKED_CACHES)


def _is_our_class(instance: object) -> bool:
    return type(instance).__module__.startswith("latentkv.")


def _check_sparse(config: Any, sparse: _Sparse) -> None:
    _require_sparse_gpu(config.model_config)
    parallel, attention = config.parallel_config, config.attention_config
    _require(config, "--dtype", config.model_config.dtype, [torch.bfloat16])
    _require(config, "--decode-context-parallel-size", parallel.decode_context_parallel_size, [1])
    _require(config, "--prefill-context-parallel-size", parallel.prefill_context_parallel_size, [1])
    if sparse is _V41:  # its stages would hand on our lists of slots as lists of positions
        _require(config, "--pipeline-parallel-size", parallel.pipeline_parallel_size, [1])
    _require(config, "hisparse_config", attention.hisparse_config, [None])
    _require(config, "VLLM_BATCH_INVARIANT", int(envs.VLLM_BATCH_INVARIANT), [0])
    if owns_indexer():
        _require(config, "indexer_kv_dtype", attention.indexer_kv_dtype, sparse.index_keys)


def _require_sparse_gpu(model: Any) -> None:
    capability = current_platform.get_device_capability() if current_platform.is_cuda() else None
    if capability is None or capability.major not in _SPARSE_GPUS:
        device = f"compute capability {capability.as_version_str()}" if capability else current_platform.device_name
        raise NotImplementedError(
            f"The device is {device}; latentkv serves {model.architecture} only on NVIDIA's Hopper and data-centre "
            "Blackwell. Leave out --attention-backend CUSTOM to use vLLM's own attention"
        )


def _require(config: Any, name: str, value: object, allowed: Collection[object]) -> None:
    if value not in allowed:
        choices = ("one of " if len(allowed) > 1 else "") + ", ".join(map(str, allowed))
        raise NotImplementedError(
            f"{name} is {value}; for {config.model_config.architecture} with latentkv it must be {choices}"
        )


def _require_release(feature: str) -> None:
    if Version(vllm.__version__).release < Version(_SPARSE_SINCE).release:
        raise NotImplementedError(f"vLLM is {vllm.__version__}; with latentkv, {feature} needs vLLM {_SPARSE_SINCE}")


def _other_model(model: Any) -> NotImplementedError:
    return NotImplementedError(
        f"The model is {model.architecture}; latentkv serves dense MLA models, such as DeepSeek V2 and V3 and Kimi, "
        f"and {', '.join(_SPARSE)}. Leave out --attention-backend CUSTOM to use vLLM's own attention"
    )
