"""latentkv as SGLang's `latentkv` attention back end. See docs/sglang.md."""

import functools
import logging
import os
from collections.abc import Callable
from typing import Any

from latentkv.integrations.sglang import private
from latentkv.integrations.sglang.names import FP4_REQUEST, NAME

__all__ = ["NAME", "register"]

logger = logging.getLogger(__name__)

# The steps in which SGLang resolves a server's arguments, and the functions of `arguments` that wrap them.
_STEPS = {
    "handle_model_specific_adjustments": "choose_defaults",
    "handle_kv4_compatibility": "allow_fp4",
    "handle_speculative_decoding": "check_drafts",
    "validate_training_free_loop": "check_outcome",  # the last step
}


def register() -> None:
    """SGLang calls this in each of its processes. It changes nothing for a server that doesn't ask for `latentkv`."""
    try:
        from sglang.srt.arg_groups.choices import add_attention_backend_choices
        from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
        from sglang.srt.layers.attention.attention_registry import register_attention_backend

        for step, wrapper in _STEPS.items():
            register_resolution_hook(step)(functools.partial(_resolve, wrapper))
    except (ImportError, ValueError) as error:  # another release must still start with latentkv installed
        logger.warning("%s", private.unsupported(str(error)))
        return
    if FP4_REQUEST in os.environ:
        private.allow_fp4_pool()
    # The name comes last, so that it never exists without its checks.
    register_attention_backend(NAME)(_create_backend)
    add_attention_backend_choices([NAME])


def _resolve(wrapper: str, server_args: Any, stock: Callable[[Any], None]) -> None:
    # These attributes stay as the user gave them, whatever SGLang has decided since.
    roles = ("", "prefill_", "decode_", "speculative_draft_")
    if any(getattr(server_args, f"{role}attention_backend", None) == NAME for role in roles):
        getattr(private.load("arguments"), wrapper)(server_args, stock)
    else:
        stock(server_args)


def _create_backend(runner: Any) -> Any:
    private.check_signatures()
    backend = private.load("backend").LatentKVBackend(runner)
    private.enter_tables(runner)
    return backend
