"""The tables of SGLang that a plugin can't enter by a public hook. This runs only once latentkv has been asked for."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import sglang
from sglang.srt.models.deepseek_common import attention_backend_handler
from sglang.srt.models.deepseek_common.utils import FORWARD_ABSORB_CORE_ATTENTION_BACKENDS
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.speculative.draft_utils import DraftBackendFactory
from sglang.srt.utils import is_hip

import latentkv as lkv
from latentkv.integrations.sglang import NAME
from latentkv.integrations.sglang.backend import LatentKVBackend, LatentKVDraftBackend

RELEASE = "1.0.1"  # pyproject.toml's extra has the same

_SIGNATURES = (
    (attention_backend_handler, "_dispatch_mla_subtype", "attn, forward_batch"),
    (DraftBackendFactory, "_create_backend", "self, backend_name, backend_map, error_template, stamps_children"),
)


def connect(runner: Any) -> None:
    _check_signatures()
    # For a name without a rule, SGLang expands a prefill's keys for each head. This rule always keeps the latent rows.
    attention_backend_handler.AttentionBackendRegistry.register(NAME, attention_backend_handler._dispatch_mla_subtype)
    if not runner.is_draft_worker and _may_split_rope(runner) and NAME not in FORWARD_ABSORB_CORE_ATTENTION_BACKENDS:
        FORWARD_ABSORB_CORE_ATTENTION_BACKENDS.append(NAME)
    if runner.is_draft_worker:
        _serve_drafts()


def _check_signatures() -> None:
    for owner, name, expected in _SIGNATURES:
        found = ", ".join(inspect.signature(getattr(owner, name)).parameters) if hasattr(owner, name) else None
        if found != expected:
            difference = f"it has no {name}" if found is None else f"its {name} takes ({found})"
            raise ImportError(
                f"SGLang is {sglang.__version__}; latentkv {lkv.__version__} works with SGLang {RELEASE}. Install "
                f"that, or choose another attention back end. What differs: {difference}"
            )


def _may_split_rope(runner: Any) -> bool:
    """A listed back end gets the rope parts apart, which saves two copies a layer.

    But SGLang then leaves Mistral's scaling of the query to the back end, and on some AMD GPUs the rotation too.
    """
    return not is_hip() and getattr(runner.model_config.hf_text_config, "llama_4_scaling", None) is None


@functools.cache
def _serve_drafts() -> None:
    from sglang.srt.layers.attention.triton_backend import TritonAttnBackend

    target = f"{DraftBackendFactory.__module__}.DraftBackendFactory._create_backend"
    HookRegistry.register(target, _create_draft_backend, HookType.AROUND)
    HookRegistry.apply_hooks()
    # SGLang captures the draft's extension only for instances of a few classes. Ours becomes a virtual subclass of
    # this one, which inherits nothing. Otherwise only Gemma's code asks for that class, and Gemma is no MLA model.
    TritonAttnBackend.register(LatentKVBackend)


def _create_draft_backend(
    stock: Callable[..., Any],
    factory: Any,
    backend_name: str,
    backend_map: dict[str, Any],
    error_template: str,
    stamps_children: bool = False,
) -> Any:
    def create() -> tuple[str, Any]:
        if stamps_children:  # only the back end of the draft's decodes has children
            return NAME, LatentKVDraftBackend(factory.draft_model_runner, factory.speculative_num_steps)
        return NAME, LatentKVBackend(factory.draft_model_runner)

    return stock(factory, backend_name, backend_map | {NAME: create}, error_template, stamps_children)
