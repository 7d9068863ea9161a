"""What the vLLM plug-in refuses as a worker starts, and that its private hooks fit the installed release."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from vllm_tools import need_vllm

need_vllm("0.36")

V3, V32, V4, V41 = (f"DeepseekV{version}ForCausalLM" for version in (3, 32, 4, 41))
FOUR_BIT = "nvfp4_ds_mla"


def prepare(architecture, cache="auto", changes=(), gpu=(9, 0), rocm=False):
    from vllm.config import AttentionConfig
    from vllm.platforms.interface import DeviceCapability

    from latentkv.integrations.vllm import support

    config = SimpleNamespace(attention_config=AttentionConfig(), additional_config={})
    text = SimpleNamespace(index_topk=None if architecture == V3 else 512)
    config.model_config = SimpleNamespace(architecture=architecture, use_mla=True, dtype=torch.bfloat16)
    config.model_config.hf_text_config, config.cache_config = text, SimpleNamespace(cache_dtype=cache)
    config.parallel_config = SimpleNamespace(decode_context_parallel_size=1, prefill_context_parallel_size=1)
    config.parallel_config.pipeline_parallel_size = 1
    for path, value in dict(changes).items():
        owner, name = path.split(".")
        setattr(getattr(config, owner), name, value)
    platform = SimpleNamespace(is_cuda=lambda: not rocm, is_rocm=lambda: rocm, device_name="rocm" if rocm else "cuda")
    platform.get_device_capability = lambda: DeviceCapability(*gpu)
    with mock.patch.object(support, "current_platform", platform):
        support.prepare(config)
    return config


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((V3, "fp8_ds_mla"), f"--kv-cache-dtype is fp8_ds_mla; for {V3} with latentkv it must be one of auto, "),
        ((V3, "mxfp4_mla"), "--kv-cache-dtype is mxfp4_mla; .* fp8_e4m3, nvfp4_ds_mla$"),
        ((V4, FOUR_BIT), f"--kv-cache-dtype is {FOUR_BIT}; for {V4} .* fp8_ds_mla$"),
        ((V41, "bfloat16"), f"--kv-cache-dtype is bfloat16; for {V41}"),
        ((V3, "auto", {"model_config.use_mla": False}), f"The model is {V3}; latentkv serves dense MLA models"),
        (("Glm5NextForCausalLM",), f"The model is Glm5NextForCausalLM; .* {V41}"),
        ((V32, "auto", {"model_config.dtype": torch.float16}), "--dtype is torch.float16; .* must be torch.bfloat16"),
        ((V32, "auto", {"parallel_config.decode_context_parallel_size": 2}), "context-parallel-size is 2; .* be 1"),
        ((V4, "auto", {"parallel_config.prefill_context_parallel_size": 2}), "context-parallel-size is 2; .* be 1"),
        ((V41, "auto", {"parallel_config.pipeline_parallel_size": 2}), "--pipeline-parallel-size is 2; .* be 1"),
        ((V32, "auto", {"attention_config.indexer_kv_dtype": "mxfp4"}), "indexer_kv_dtype is mxfp4; .* auto, fp8$"),
        ((V32, "auto", {}, (8, 0)), f"The device is compute capability 8.0; latentkv serves {V32} only on"),
        ((V4, "auto", {}, (12, 0)), "The device is compute capability 12.0"),
        ((V41, "auto", {}, (9, 4), True), "The device is rocm"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(NotImplementedError, match=message):
        prepare(*arguments)


def test_an_older_release_serves_only_dense_models_in_8_and_16_bits(monkeypatch):
    monkeypatch.setattr("vllm.__version__", "0.35.1")
    prepare(V3, "fp8")
    for arguments, feature in (((V3, FOUR_BIT), f"--kv-cache-dtype {FOUR_BIT}"), ((V32,), V32)):
        with pytest.raises(NotImplementedError, match=f"vLLM is 0.35.1; with latentkv, {feature} needs vLLM 0.36"):
            prepare(*arguments)


@pytest.mark.parametrize("architecture", [V32, V4, V41])
def test_the_hooks_of_a_sparse_model_fit(architecture):
    assert prepare(architecture, "fp8").cache_config.cache_dtype == "fp8_ds_mla"


def test_the_hooks_of_kimi_fit():
    from vllm.models.kimi_k3.nvidia import mla, model

    prepare("KimiLinearForCausalLM", FOUR_BIT, {"model_config.hf_text_config": None})
    assert model.MultiHeadLatentAttention.__wrapped__ is mla.MultiHeadLatentAttention


def test_keys_with_other_scales_keep_vllms_indexer(monkeypatch):
    from latentkv.integrations.vllm import support

    monkeypatch.setattr("vllm.utils.deep_gemm.mqa_logits_use_mx_scales", lambda: True)
    assert not support.owns_indexer()


@pytest.mark.parametrize("change", [None, lambda config, device: None])
def test_a_changed_private_name_is_refused(monkeypatch, change):
    from latentkv.integrations.vllm import private

    path = "vllm.models.deepseek_v4.attention.DeepseekV4Attention._get_indexer_cls"
    monkeypatch.setattr(path, change) if change else monkeypatch.delattr(path)
    reason = rf"its {path} takes \(config, device\)" if change else f"it has no {path}"
    with pytest.raises(ImportError, match=f"works with vLLM 0.32 to 0.36.*{reason}"):
        private.serve_v4.__wrapped__()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(kv_source_layer_ids=[1, 2]), r"kv_source_layer_ids is \[1, 2\]; .* index_source_layer_ids, \[1, 3\]"),
        (dict(candidate_topk_blocks=512), "candidate_topk_blocks is 512; .* more than index_topk, 512"),
    ],
)
def test_other_designs_of_v41_are_refused(changes, message):
    from latentkv.integrations.vllm import v41

    model = dict(kv_source_layer_ids=[1], index_source_layer_ids=[1, 3], candidate_source_layer_id=1, index_topk=512)
    with pytest.raises(NotImplementedError, match=message):
        v41.Attention(SimpleNamespace(model_config=SimpleNamespace(hf_config=SimpleNamespace(**model | changes))))
