"""What the back end reads of a ModelRunner, with SGLang's real pools and one of its real layers, but no engine."""

import functools
import tempfile
from types import SimpleNamespace

import torch

import sglang_model
from sglang_model import HEADS, TOPK
from sglang_on_any_device import DEVICE

SM_SCALE, STEPS, CONTEXT, GRAPH_BATCH = 0.1352, 3, 192, 4
DTYPES = dict(auto=torch.bfloat16, fp8_e4m3=torch.float8_e4m3fn, fp4_mx_block16=torch.float4_e2m1fn_x2)


@functools.lru_cache(maxsize=1)
def published_config(family):
    """Publishes the arguments of a server that speculates, as its scheduler would."""
    from sglang.srt.arg_groups.model_override_base import model_config_of
    from sglang.srt.runtime_context import SpawnRanks, publish

    drafts = f"--speculative-num-steps {STEPS} --speculative-eagle-topk 1 --speculative-num-draft-tokens {STEPS + 1}"
    flags = f"--device {DEVICE} --attention-backend latentkv --speculative-algorithm EAGLE {drafts}"
    with tempfile.TemporaryDirectory() as folder:
        sglang_model.config(family).save_pretrained(folder)
        server_args = sglang_model.resolved_arguments(folder, flags)
        publish(server_args, role="scheduler", ranks=SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0))
        return model_config_of(server_args)


def make_runner(cache="auto", page_size=64, family="DeepseekV3", is_draft=False):
    """Requests 1 to 4 have their pages in a random order."""
    from sglang.srt.layers.radix_attention import RadixAttention
    from sglang.srt.mem_cache import memory_pool
    from sglang.srt.models.deepseek_v2 import DeepseekV2AttentionMLA

    model_config = published_config(family)
    torch.manual_seed(0)
    slots = GRAPH_BATCH * CONTEXT
    requests = memory_pool.ReqToTokenPool(GRAPH_BATCH, CONTEXT, DEVICE, False)
    pages = 1 + torch.randperm(slots // page_size)
    requests.req_to_token[1:] = (pages[:, None] * page_size + torch.arange(page_size)).view(GRAPH_BATCH, CONTEXT)
    model = DeepseekV2AttentionMLA.__new__(DeepseekV2AttentionMLA)  # its projections would need a process group
    torch.nn.Module.__init__(model)
    model.attn_mqa = RadixAttention(HEADS, 576, SM_SCALE, 1, layer_id=0, v_head_dim=512)
    shape = dict(size=slots, page_size=page_size, kv_lora_rank=512, qk_rope_head_dim=64, layer_num=1)
    shape |= dict(dtype=DTYPES[cache], device=DEVICE, enable_memory_saver=False)
    if family == "DeepseekV3":
        model.indexer = None
        pool = (memory_pool.MLATokenToKVPoolFP4 if cache == "fp4_mx_block16" else memory_pool.MLATokenToKVPool)(**shape)
    else:
        model.indexer = make_indexer(model_config.hf_config)
        pool = memory_pool.DSATokenToKVPool(**shape, index_head_dim=128, kv_cache_dim=576 if cache == "auto" else 656)
    return SimpleNamespace(
        model=model,
        model_config=model_config,
        token_to_kv_pool=pool,
        req_to_token_pool=requests,
        runner_ids=None,
        device=DEVICE,
        dtype=torch.bfloat16,
        kv_cache_dtype_str=cache,
        is_draft_worker=is_draft,
        draft_attention_backend=None,
        prefill_attention_backend_str="latentkv",
    )


def make_indexer(config):
    from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
    from sglang.srt.model_loader.utils import set_default_torch_dtype

    with set_default_torch_dtype(torch.bfloat16), torch.device(DEVICE):
        indexer = Indexer(
            hidden_size=config.hidden_size,
            index_n_heads=config.index_n_heads,
            index_head_dim=128,
            rope_head_dim=64,
            index_topk=TOPK,
            q_lora_rank=config.q_lora_rank,
            max_position_embeddings=CONTEXT,
            rope_theta=1e4,
            rope_scaling=config.rope_parameters | dict(rope_type="deepseek_yarn"),
            layer_id=0,
            scale_fmt="ue8m0",
            is_neox_style=not getattr(config, "indexer_rope_interleave", False),
            config=config,
        )
    for weight in indexer.requires_grad_(False).parameters():
        weight.normal_(std=0.1 if weight.ndim == 2 else 1)
    return indexer


def create_backend(runner):
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS

    return ATTENTION_BACKENDS["latentkv"](runner)


def write_as_sglang(runner, slots, rows):
    """Compiled, its 4-bit writer computes in float32. Uncompiled, it does so only when given float32."""
    runner.token_to_kv_pool.set_kv_buffer(runner.model.attn_mqa, slots, rows.float()[:, None], None)


def make_batch(mode, requests, lengths):
    from sglang.srt.model_executor.forward_mode import ForwardMode

    return SimpleNamespace(
        forward_mode=ForwardMode[mode],
        batch_size=len(requests),
        req_pool_indices=torch.tensor(requests, device=DEVICE),
        seq_lens=torch.tensor(lengths, device=DEVICE),
    )
