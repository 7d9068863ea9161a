"""latentkv as vLLM's `CUSTOM` attention back end. See docs/vllm.md."""

from typing import Any

__all__ = ["BACKEND", "register"]

BACKEND = "latentkv.integrations.vllm.checked.LatentKVBackend"


def register() -> None:
    """vLLM calls this in each of its processes. It changes nothing for a model that doesn't ask for `CUSTOM`."""
    from vllm.platforms import current_platform

    from latentkv.integrations.vllm import private

    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
    except ImportError:  # a vLLM that keeps its back ends elsewhere must still start with latentkv installed
        return

    # A name of our own would not do: a spawned engine unpickles its config before it loads plugins.
    custom = AttentionBackendEnum.CUSTOM
    if custom.is_overridden():
        return
    register_backend(custom, BACKEND)
    private.watch_workers()
    if current_platform.is_cpu():
        private.honour_choice_on_cpu(type(current_platform))


def is_ours(choice: Any) -> bool:
    """Whether a member of vLLM's `AttentionBackendEnum`, or None, means latentkv."""
    return choice is not None and choice.name == "CUSTOM" and choice.is_overridden() and choice.get_path() == BACKEND


def is_asked_for(config: Any) -> bool:
    attention = config.attention_config
    return is_ours(attention.backend_per_kind.get("mla_attention", attention.backend))
