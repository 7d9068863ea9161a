"""latentkv as vLLM's `CUSTOM` attention back end. See docs/vllm.md."""

from typing import Any

__all__ = ["BACKEND", "register"]

BACKEND = "latentkv.integrations.vllm.checked.LatentKVBackend"


def register() -> None:
    """vLLM calls this in each of its processes. It changes nothing for a model that doesn't ask for `CUSTOM`."""
    from vllm.platforms import current_platform

    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
    except ImportError:  # a vLLM that keeps its back ends elsewhere must still start with latentkv installed
        return

    # A name of our own would not do: a spawned engine unpickles its config before it loads plugins.
    custom = AttentionBackendEnum.CUSTOM
    if custom.is_overridden():
        return
    register_backend(custom, BACKEND)
    if current_platform.is_cpu():
        _honour_choice(type(current_platform), custom)


def _honour_choice(platform: Any, custom: Any) -> None:
    """vLLM's CPU platform would answer a request for `CUSTOM` with one of its own back ends."""
    stock_choice = platform.get_attn_backend_cls

    def choose(selected_backend: Any, *args: Any, **kwargs: Any) -> Any:
        if selected_backend is custom and custom.get_path() == BACKEND:
            layer = args[0] if args else kwargs["attn_selector_config"]
            if layer.use_mla and not layer.use_sparse:
                return BACKEND
        return stock_choice(selected_backend, *args, **kwargs)

    platform.get_attn_backend_cls = staticmethod(choose)
