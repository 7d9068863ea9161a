"""The defaults and refusals that follow from a server's arguments, which SGLang resolves before it loads weights."""

import logging
import os
from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.model_override_base import (
    attention_backends_of,
    get_default_attn_backend,
    model_config_of,
    resolving_view,
)
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.configs.model_config import AttentionArch, is_deepseek_dsa, is_deepseek_v4
from sglang.srt.utils import is_hip

from latentkv.integrations.sglang.names import FP4_REQUEST, NAME

logger = logging.getLogger(__name__)

Step = Callable[[Any], None]

_FP4 = "fp4_mx_block16"
_CACHE_DTYPES = ("auto", "bf16", "bfloat16", "fp8_e4m3")
_GPU_PAGE_SIZE = 64  # SGLang's own default is 1, at which a GPU looks up and copies each row by itself

# The values that we can serve of each argument. The first is SGLang's default.
_SERVED: dict[str, tuple[Any, ...]] = {
    "kv_cache_dtype": (*_CACHE_DTYPES, _FP4),
    "speculative_draft_kv_cache_dtype": (None, *_CACHE_DTYPES),
    # These place a request's rows elsewhere than in its slots of one local pool.
    "dcp_size": (1,),
    "attn_cp_size": (1,),
    "enable_prefill_cp": (False,),
    "enable_kv_cache_sharding": (False,),
    "enable_unified_memory": (False,),
    "enable_page_major_kv_layout": (False,),
    "enable_hisparse": (False,),
    # These decode with kernels of their own.
    "enable_nvidia_megakernel": (False,),
    "enable_amd_monokernel": (False,),
    # These need a mask that is not causal.
    "dllm_algorithm": (None,),
    "enable_mis": (False,),
    # Its drafts reach back before the accepted tokens, in graphs of another kind.
    "enable_multi_layer_eagle": (False,),
    # These split, rebuild or trace the back end, which has not been tried.
    "enable_two_batch_overlap": (False,),
    "speculative_adaptive": (False,),
    "enable_torch_compile": (False,),
    # Our calls don't ask for batch invariance.
    "enable_deterministic_inference": (False,),
}
# NGRAM is missing because its drafts branch even at a breadth of 1, where each matching suffix starts a chain.
_CHAIN_ALGORITHMS = ("EAGLE", "EAGLE3", "NEXTN", "STANDALONE")
_SERVED_WITH_FP4: dict[str, tuple[Any, ...]] = {
    "prefill_attention_backend": (NAME,),
    "speculative_draft_attention_backend": (None, NAME),
    # SGLang's transfers of a 4-bit pool don't all carry its block scales.
    "disaggregation_mode": ("null",),
    "enable_hierarchical_cache": (False,),
    "enable_lmcache": (False,),
}


def check_model(config: Any, remedy: str) -> None:
    """Refuses a model unless all its layers are dense MLA."""
    if is_deepseek_dsa(config.hf_config) or is_deepseek_v4(config.hf_config):
        fault = "has sparse attention"
    elif config.attention_arch != AttentionArch.MLA:
        fault = "is not an MLA model"
    elif mambaish_config(config):
        fault = "has linear-attention layers"
    else:
        return
    raise ValueError(
        f"{config.hf_config.architectures[0]} {fault}; in SGLang, latentkv serves dense MLA models, such as DeepSeek "
        f"V2 and V3 and Kimi K2. {remedy}"
    )


def choose_defaults(server_args: Any, stock: Step) -> None:
    """Comes before the step in which some models replace the back end."""
    args, model = resolving_view(server_args), model_config_of(server_args)
    check_model(model, "Leave out --attention-backend to use SGLang's own back end.")
    _require(args, _SERVED)
    if args.kv_cache_dtype == _FP4 and args.device == "cuda" and not is_hip():
        raise _refusal("kv_cache_dtype", _FP4, _CACHE_DTYPES, "with latentkv on an NVIDIA GPU")
    on_cpu = args.device == "cpu"
    prefill = server_args.prefill_attention_backend or server_args.attention_backend
    if server_args.prefill_attention_backend is None and prefill in (None, NAME):
        # Expanding the keys for each head is less arithmetic for a long prefill, so that is left to SGLang. But on
        # the CPU it has no such kernel without AMX, and only its CUDA kernels read a 4-bit cache.
        ours = on_cpu or args.kv_cache_dtype == _FP4
        prefill = NAME if ours else get_default_attn_backend(server_args, True, model)
    declare_resolution(
        server_args,
        NAME,
        prefill_attention_backend=prefill,
        page_size=args.page_size or (1 if on_cpu else _GPU_PAGE_SIZE),
        speculative_attention_mode="decode",  # or the prefill back end would verify the drafts
    )
    stock(server_args)


def allow_fp4(server_args: Any, stock: Step) -> None:
    """SGLang's step lets only two of its own back ends have this cache."""
    args = resolving_view(server_args)
    if args.kv_cache_dtype == _FP4:
        _require(args, _SERVED_WITH_FP4, f"with latentkv and {_FP4}")
        os.environ[FP4_REQUEST] = "1"
    else:
        stock(server_args)


def check_drafts(server_args: Any, stock: Step) -> None:
    """SGLang's step fills in the shape of the drafts. Its own refusal of a tree would advise pages of one token."""
    args, condition = resolving_view(server_args), "with latentkv, which verifies chains of drafts and no trees,"
    if args.speculative_algorithm is None:
        stock(server_args)
        return
    if args.speculative_algorithm.upper() not in _CHAIN_ALGORITHMS:
        raise _refusal("speculative_algorithm", args.speculative_algorithm, _CHAIN_ALGORITHMS, condition)
    _require(args, {"speculative_eagle_topk": (None, 1)}, condition)
    stock(server_args)
    _require(args, {"speculative_algorithm": _CHAIN_ALGORITHMS, "speculative_eagle_topk": (1,)}, condition)


def check_outcome(server_args: Any, stock: Step) -> None:
    stock(server_args)
    args = resolving_view(server_args)
    prefill, decode = attention_backends_of(args)
    if decode != NAME:
        raise ValueError(
            f"The decode attention back end is {decode}, so latentkv would not decode. Use --attention-backend "
            "latentkv, and no --decode-attention-backend."
        )
    _require(args, _SERVED)
    if prefill != NAME:
        # A mixed step's decodes would go to the prefill back end.
        _require(args, {"enable_mixed_chunk": (False,)}, "unless --prefill-attention-backend is latentkv too,")
    # SGLang has the back end that extends a draft model prefill it too.
    if (prefill == NAME or args.speculative_algorithm) and args.cuda_graph_config.prefill.backend == "full":
        raise _refusal("cuda_graph_backend_prefill", "full", ("breakable", "disabled"), "when latentkv prefills")
    logger.info("Using latentkv for MLA decode, and %s for prefill.", prefill)


def _require(args: Any, served: dict[str, tuple[Any, ...]], condition: str = "with latentkv") -> None:
    for name, allowed in served.items():
        if (value := getattr(args, name)) not in allowed:
            raise _refusal(name, value, allowed, condition)


def _refusal(name: str, value: Any, allowed: tuple[Any, ...], condition: str) -> ValueError:
    choices = " or ".join(str(each) for each in allowed if each) or "left out"
    flag, given = "--" + name.replace("_", "-"), "set" if value is True else value
    return ValueError(f"{flag} is {given}; {condition} it must be {choices}")
