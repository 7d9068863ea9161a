"""What a plug-in can't reach by a public hook of vLLM, and the check that the installed release still fits it.

Every process imports this file, so it imports a model's code only once latentkv has been asked to serve that model.
"""

import contextlib
import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable
from types import ModuleType
from typing import Any

import latentkv as lkv
from latentkv.integrations.vllm import BACKEND, is_asked_for, is_ours

OLDEST, NEWEST = "0.32", "0.36"  # pyproject.toml's extra has the same range

_V32, _V4, _V41 = (f"vllm.models.deepseek_{name}" for name in ("v32", "v4", "v41"))
_KIMI = "vllm.models.kimi_k3.nvidia"


def unsupported(reasons: list[str]) -> ImportError:
    import vllm

    return ImportError(
        f"vLLM is {vllm.__version__}; latentkv {lkv.__version__} works with vLLM {OLDEST} to {NEWEST}. Install one of "
        f"those, or choose another attention back end. What differs: {'; '.join(reasons)}"
    )


def load(module: str) -> ModuleType:
    """One of the plug-in's modules, or an ImportError that names the releases that work."""
    try:
        return importlib.import_module(f"{__package__}.{module}")
    except (ImportError, AttributeError) as error:
        raise unsupported([str(error)]) from error


def watch_workers() -> None:
    """Sparse models choose their attention by themselves, and no hook gives a plug-in the config before they do."""

    def start(stock: Callable[..., None], worker: Any, *args: Any, **kwargs: Any) -> None:
        stock(worker, *args, **kwargs)
        if is_asked_for(worker.vllm_config):
            support = load("support")
            support.prepare(worker.vllm_config)
            worker.load_model = functools.partial(load_model, worker.load_model, support, worker.vllm_config)

    def load_model(stock: Callable[..., None], support: ModuleType, config: Any, **options: Any) -> None:
        stock(**options)
        support.check_layers(config)

    with contextlib.suppress(ImportError):  # any release must start where latentkv is not asked for
        _wrap("vllm.v1.worker.worker_base.WorkerBase.__init__", "", start)


def honour_choice_on_cpu(platform: Any) -> None:
    """vLLM's CPU platform would answer a request for `CUSTOM` with one of its own back ends."""
    stock_choice = platform.get_attn_backend_cls

    def choose(selected_backend: Any, *args: Any, **kwargs: Any) -> Any:
        if is_ours(selected_backend):
            layer = args[0] if args else kwargs["attn_selector_config"]
            if layer.use_mla and not layer.use_sparse:
                return BACKEND
        return stock_choice(selected_backend, *args, **kwargs)

    platform.get_attn_backend_cls = staticmethod(choose)


@functools.cache
def serve_four_bit_prefills() -> None:
    """vLLM's reader of a cached prefix in these rows runs only on Blackwell."""
    gather = load("four_bit").gather_context
    _wrap(
        "vllm._custom_ops.cp_gather_and_upconvert_nvfp4_kv_cache",
        "src_cache, dst, block_table, workspace_starts, batch_size, seq_starts",
        lambda stock, *args, **kwargs: gather(*args, **kwargs),
    )


@functools.cache
def serve_four_bit_kimi() -> None:
    kimi, layer = load("kimi"), f"{_KIMI}.mla.MultiHeadLatentAttention"
    rows = "kv_c_normed, k_pe, positions, cos_sin_cache, slot_mapping"
    _check(f"{layer}._attn_read_kv_cache", "self")
    _check(f"{layer}._decode_concat_cache", f"self, ql_nope, q_pe, {rows}")
    _check(f"{layer}._forward_prefill_fused", f"self, q, {rows}, attn_metadata, out")
    _wrap(f"{_KIMI}.model.MultiHeadLatentAttention", "config", kimi.make_layer)


@functools.cache
def serve_v32() -> None:
    v32 = load("v32")
    _wrap(f"{_V32}.nvidia.model.DeepseekV32Attention", "vllm_config, config, prefix", v32.make_layer)
    _wrap(f"{_V32}.attention.fused_norm_rope", "positions, q_c", v32.write_rows)
    indexer = "hidden_states, k_cache_prefix, kv_cache, q_quant, q_scale, k, weights"
    _wrap(f"{_V32}.attention.sparse_attn_indexer", indexer, v32.run_indexer)


@functools.cache
def serve_v4() -> None:
    v4 = load("v4")
    _check(f"{_V4}.attention.DeepseekV4Attention._get_indexer_cls", "self, vllm_config")
    _check(f"{_V4}.attention.DeepseekV4Indexer._get_cache_cls", "self")
    _check(f"{_V4}.attention.DeepseekV4Indexer._get_attn_cls", "self")
    _check(f"{_V4}.attention.DeepseekV4Indexer._get_compressor_cls", "self")
    store = "self, state_metadata, state_cache, state_width, positions, rotary_emb, attn_metadata, pdl_kwargs"
    _check(f"{_V4}.compressor.DeepseekCompressor._compress_norm_rope_store", store)
    _choose_layer(_V4, v4.Attention)
    for module in (f"{_V4}.attention", "vllm.v1.attention.backends.mla.indexer"):  # the layer asks, and so do warm-ups
        _wrap(f"{module}.dsa_indexer_uses_fp4", "vllm_config", v4.uses_four_bit_kernels)


@functools.cache
def serve_v41() -> None:
    v41 = load("v41")
    _check(f"{_V41}.attention.DeepseekV4Attention._indexer_cls", "self, k_cache")
    _check(f"{_V41}.attention.DeepseekV4Attention._indexer_cache_cls", "self")
    _check(f"{_V41}.attention.DeepseekV4Attention._compressed_kv_cache", "self")
    _check(f"{_V41}.attention.DeepseekV4Indexer._produce_k", "self, latent, positions, rotary_emb")
    _check(f"{_V41}.compressor.DeepseekCompressor.insert_cache", "self, latent, positions, rotary_emb")
    _choose_layer(_V41, v41.Attention)
    _wrap(f"{_V41}.attention._use_v41_mxfp8_kv_record", "", v41.uses_own_rows)
    _wrap(f"{_V41}.attention._indexer_uses_fp4", "vllm_config", v41.uses_four_bit_keys)
    # vLLM replays a step's metadata from a graph only if it knows every builder.
    recordable = f"{_V41}.nvidia.specialized_decode.runtime.metadata_graphs._recordable_builders"
    _wrap(recordable, "", lambda stock: stock() | v41.BUILDERS)


def _choose_layer(model: str, layer: type) -> None:
    _check(f"{model}.attention.DeepseekV4Attention.forward_mqa", "self, q, kv, positions, output")
    _check(f"{model}.attention.DeepseekV4Attention._sparse_indexer_and_attn", "self, hidden_states, index_q")
    choice = f"{model}.nvidia.model._select_dsv4_attn_cls"
    _wrap(choice, "vllm_config", lambda stock, config: layer if is_asked_for(config) else stock(config))


def _check(path: str, leading: str) -> Any:
    """What `path` names, if its parameters start with these."""
    try:
        found = pkgutil.resolve_name(path)
    except (AttributeError, ImportError) as error:
        raise unsupported([f"it has no {path}"]) from error
    parameters = ", ".join(inspect.signature(found).parameters)
    if leading and not f"{parameters},".startswith(f"{leading},"):
        raise unsupported([f"its {path} takes ({parameters})"])
    return found


def _wrap(path: str, leading: str, wrapper: Callable[..., Any]) -> None:
    """Has calls of `path` go to `wrapper`, which gets what they went to before as its first argument."""
    stock = _check(path, leading)

    @functools.wraps(stock, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    owner, name = path.rsplit(".", 1)
    setattr(pkgutil.resolve_name(owner), name, wrapped)
