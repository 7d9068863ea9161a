"""latentkv as SGLang's `latentkv` attention back end. See docs/sglang.md."""

from typing import Any

__all__ = ["NAME", "register"]

NAME = "latentkv"


def register() -> None:
    """SGLang calls this in each of its processes. It changes nothing for a server that doesn't ask for `latentkv`."""
    from sglang.srt.arg_groups.choices import add_attention_backend_choices
    from sglang.srt.layers.attention.attention_registry import register_attention_backend

    from latentkv.integrations.sglang import arguments

    # SGLang only logs a plugin's exception. The name comes last, so that it never exists without its checks.
    arguments.register_hooks()
    register_attention_backend(NAME)(_create_backend)
    add_attention_backend_choices([NAME])


def _create_backend(runner: Any) -> Any:
    from latentkv.integrations.sglang import private
    from latentkv.integrations.sglang.backend import LatentKVBackend

    private.connect(runner)
    return LatentKVBackend(runner)
