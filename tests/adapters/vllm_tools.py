"""What the tests of the vLLM plug-in share."""

import importlib.util
import os
from types import SimpleNamespace

import pytest
import torch


def need_vllm(release):
    if (
        importlib.util.find_spec("vllm") and not torch.cuda.is_available()
    ):  # its usual wheel finds no platform by itself
        os.environ.update(VLLM_TARGET_DEVICE="cpu", TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    pytest.importorskip("vllm", minversion=release)


def speculating(drafts, trimmed=False):
    """As much of vLLM's config as says how long a decode's query may be."""
    speculation = SimpleNamespace(num_speculative_tokens=drafts, max_num_new_slots_for_drafting=0, parallel_drafting=0)
    speculation.enable_adaptive_verification = trimmed
    return SimpleNamespace(speculative_config=speculation if drafts else None)
