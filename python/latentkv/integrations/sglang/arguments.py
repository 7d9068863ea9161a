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
from sglang.srt.configs.model_config import AttentionArch, get_dsa_index_kpool, is_deepseek_dsa, is_deepseek_v4
from sglang.srt.environ import envs
from sglang.srt.model_executor.cuda_graph_config import Backend, Phase, with_phase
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
# A 4-bit cache and a sparse model's index keys stay with latentkv. SGLang's transfers of a 4-bit pool don't all carry
# its block scales, and its own kernels take index keys to be turned by a Hadamard matrix.
_SERVED_ALONE: dict[str, tuple[Any, ...]] = {
    "prefill_attention_backend": (NAME,),
    "speculative_draft_attention_backend": (None, NAME),
    "disaggregation_mode": ("null",),
    "enable_hierarchical_cache": (False,),
    "enable_lmcache": (False,),
}
_SERVED_WHEN_SPARSE: dict[str, tuple[Any, ...]] = {
    "kv_cache_dtype": _CACHE_DTYPES,  # SGLang has no 4-bit pool with index keys
    # These choose among SGLang's own kernels.
    "dsa_prefill_backend": (None,),
    "dsa_decode_backend": (None,),
    "dsa_paged_mqa_logits_backend": ("auto",),
    "dsa_topk_backend": ("sgl-kernel",),
    "speculative_dsa_topk_backend": ("sgl-kernel",),
    "enable_fp4_indexer": (False,),
    "enable_return_indexer_topk": (False,),
}
# Other sparse models add sinks, pooled keys or caches that layers share. A draft model's name ends in NextN.
_SPARSE_ARCHITECTURES = ("DeepseekV3ForCausalLM", "DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM")


def check_model(config: Any, remedy: str) -> None:
    """Refuses a model unless all its layers are MLA, dense or with DeepSeek V3.2's indexer."""
    name, sparse = config.hf_config.architectures[0], is_deepseek_dsa(config.hf_config)
    if is_deepseek_v4(config.hf_config):
        fault = "attends only through SGLang's own dsv4 back end"
    elif sparse and (
        name.removesuffix("NextN") not in _SPARSE_ARCHITECTURES or get_dsa_index_kpool(config.hf_config) > 1
    ):
        fault = "has another kind of sparse attention"
    elif sparse and is_hip():
        fault = "is sparse, and on AMD GPUs SGLang keeps its caches in aiter's layouts"
    elif config.attention_arch != AttentionArch.MLA:
        fault = "is not an MLA model"
    elif mambaish_config(config):
        fault = "has linear-attention layers"
    else:
        return
    raise ValueError(
        f"{name} {fault}; in SGLang, latentkv serves dense MLA models, such as DeepSeek V2 and V3 and Kimi K2, and on "
        f"NVIDIA GPUs DeepSeek V3.2 and GLM-5. {remedy}"
    )


def choose_defaults(server_args: Any, stock: Step) -> None:
    """Comes before the step in which some models replace the back end."""
    args, model = resolving_view(server_args), model_config_of(server_args)
    check_model(model, "Leave out --attention-backend to use SGLang's own back end.")
    _require(args, _SERVED)
    on_cpu, sparse = args.device == "cpu", is_deepseek_dsa(model.hf_config)
    prefill = server_args.prefill_attention_backend or server_args.attention_backend
    if server_args.prefill_attention_backend is None and prefill in (None, NAME):
        # Expanding the keys for each head is less arithmetic for a long prefill, so that is left to SGLang. But on
        # the CPU it has no such kernel without AMX, and a 4-bit cache or index keys stay with us.
        ours = on_cpu or sparse or args.kv_cache_dtype == _FP4
        prefill = NAME if ours else get_default_attn_backend(server_args, True, model)
    declare_resolution(
        server_args,
        NAME,
        prefill_attention_backend=prefill,
        page_size=args.page_size or (1 if on_cpu else _GPU_PAGE_SIZE),
        speculative_attention_mode="decode",  # or the prefill back end would verify the drafts
    )
    if sparse:
        _prepare_for_sparse(server_args)
    stock(server_args)


def _prepare_for_sparse(server_args: Any) -> None:
    """Comes before SGLang fills in the names of its own sparse kernels."""
    args, condition = resolving_view(server_args), "with latentkv and a sparse model"
    _require(args, _SERVED_ALONE | _SERVED_WHEN_SPARSE, condition)
    if envs.SGLANG_DSA_TOPK_BROADCAST.get():
        raise ValueError(f"SGLANG_DSA_TOPK_BROADCAST is set; {condition} each rank selects for itself. Unset it.")
    # A prefill's graph breaks around attention alone, so it would replay the indexer with a stale plan.
    _require(server_args, {"cuda_graph_backend_prefill": (None, "disabled")}, condition)
    graphs = with_phase(args.cuda_graph_config, Phase.PREFILL, backend=Backend.DISABLED)
    declare_resolution(server_args, NAME, cuda_graph_config=graphs)


def allow_fp4(server_args: Any, stock: Step) -> None:
    """SGLang's step lets only two of its own back ends have this cache."""
    args = resolving_view(server_args)
    if args.kv_cache_dtype == _FP4:
        _require(args, _SERVED_ALONE, f"with latentkv and {_FP4}")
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
