"""What a plug-in can't reach by a public hook of SGLang, and the check that the installed release still fits it.

Every process imports this file, so it imports nothing of SGLang until latentkv has been asked for.
"""

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable
from types import ModuleType
from typing import Any

import latentkv as lkv
from latentkv.integrations.sglang.names import NAME

RELEASE = "1.0.1"  # pyproject.toml's extra has the same

_IS_FP4 = "sglang.srt.utils.device.is_float4_e2m1fn_x2"
_MLA_RULE = "sglang.srt.models.deepseek_common.attention_backend_handler._dispatch_mla_subtype"
_DRAFT_FACTORY = "sglang.srt.speculative.draft_utils.DraftBackendFactory._create_backend"
_INDEXER = "sglang.srt.layers.attention.dsa.dsa_indexer.Indexer"
_BASE = "sglang.srt.layers.attention.base_attn_backend.AttentionBackend"
_SIGNATURES = {
    _IS_FP4: "dtype",
    _MLA_RULE: "attn, forward_batch",
    _DRAFT_FACTORY: "self, backend_name, backend_map, error_template, stamps_children",
    # These are public, but if a release renamed one, keys would be missing or plans stale with no error.
    f"{_INDEXER}.forward_k_only": "self, x, positions, forward_batch, layer_id",
    f"{_BASE}.init_forward_metadata_out_graph": "self, forward_batch, in_capture",
    f"{_BASE}.init_cuda_graph_state": "self, max_bs, max_num_tokens",
}


def unsupported(difference: str) -> ImportError:
    import sglang

    return ImportError(
        f"SGLang is {sglang.__version__}; latentkv {lkv.__version__} works with SGLang {RELEASE}. Install that, or "
        f"choose another attention back end. What differs: {difference}"
    )


def load(module: str) -> ModuleType:
    """One of the plug-in's modules, or an ImportError that names the release that works."""
    try:
        return importlib.import_module(f"{__package__}.{module}")
    except ImportError as error:
        raise unsupported(str(error)) from error


def check_signatures() -> None:
    for path, expected in _SIGNATURES.items():
        try:
            found = ", ".join(inspect.signature(pkgutil.resolve_name(path)).parameters)
        except (AttributeError, ImportError) as error:
            raise unsupported(f"it has no {path}") from error
        if found != expected:
            raise unsupported(f"its {path} takes ({found})")


def allow_fp4_pool() -> None:
    """SGLang builds and counts its 4-bit pool only on CUDA, where its own readers run."""
    import torch

    _wrap(_IS_FP4, lambda stock, dtype: dtype == torch.float4_e2m1fn_x2)


def enter_tables(runner: Any) -> None:
    from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry
    from sglang.srt.models.deepseek_common.utils import FORWARD_ABSORB_CORE_ATTENTION_BACKENDS
    from sglang.srt.utils import is_hip

    # For a name without a rule, SGLang expands a prefill's keys for each head. This rule always keeps the latent rows.
    AttentionBackendRegistry.register(NAME, pkgutil.resolve_name(_MLA_RULE))
    if runner.is_draft_worker:
        _serve_drafts()
        return
    # A listed back end gets the rope parts apart, which saves two copies a layer. But SGLang then leaves Mistral's
    # scaling of the query to the back end, and on some AMD GPUs the rotation too.
    scales_query = getattr(runner.model_config.hf_text_config, "llama_4_scaling", None) is not None
    if not is_hip() and not scales_query and NAME not in FORWARD_ABSORB_CORE_ATTENTION_BACKENDS:
        FORWARD_ABSORB_CORE_ATTENTION_BACKENDS.append(NAME)


def _wrap(path: str, wrapper: Callable[..., Any]) -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(path, wrapper, HookType.AROUND)
    HookRegistry.apply_hooks()


@functools.cache
def _serve_drafts() -> None:
    from sglang.srt.layers.attention.triton_backend import TritonAttnBackend

    _wrap(_DRAFT_FACTORY, _create_draft_backend)
    # SGLang captures the draft's extension only for instances of a few classes. Ours becomes a virtual subclass of
    # this one, which inherits nothing. Otherwise only Gemma's code asks for that class, and Gemma is no MLA model.
    TritonAttnBackend.register(load("backend").LatentKVBackend)


def _create_draft_backend(
    stock: Callable[..., Any],
    factory: Any,
    backend_name: str,
    backend_map: dict[str, Any],
    error_template: str,
    stamps_children: bool = False,
) -> Any:
    def create() -> tuple[str, Any]:
        backend, runner = load("backend"), factory.draft_model_runner
        if stamps_children:  # only the back end of the draft's decodes has children
            return NAME, backend.LatentKVDraftBackend(runner, factory.speculative_num_steps)
        return NAME, backend.LatentKVBackend(runner)

    return stock(factory, backend_name, backend_map | {NAME: create}, error_template, stamps_children)
