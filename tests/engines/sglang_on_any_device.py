"""Makes SGLang's usual wheel run without its kernel packages, so that CI can test the release that users install.

Nothing here touches latentkv's back end. With those packages and a GPU, only the environment is set.
"""

import importlib.util
import os
import pkgutil
import sys
from pathlib import Path
from unittest import mock

import torch

import sglang_cpu_kernels
import sglang_gpu_kernels

DEVICE = "cuda" if torch.cuda.is_available() and not torch.version.hip else "cpu"


def prepare():
    """Comes before the first import of SGLang, in each of its processes."""
    # SGLang would otherwise find its own address by connecting outwards.
    os.environ.update(SGLANG_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")
    # Importing all the other models takes longer than the rest of the start.
    models = Path(importlib.util.find_spec("sglang").origin).parent / "srt" / "models"
    unused = {module.name for module in pkgutil.iter_modules([models])} - {"deepseek_v2", "deepseek_nextn", "glm4_moe"}
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(unused)
    if DEVICE == "cpu":
        # Compiling SGLang's small helpers would take longer than the session.
        os.environ.update(SGLANG_USE_CPU_ENGINE="1", TORCHDYNAMO_DISABLE="1")
        sys.modules["sgl_kernel"] = sglang_cpu_kernels
        _let_sparse_models_start()
    elif "sgl_kernel" not in sys.modules and not importlib.util.find_spec("sgl_kernel"):
        sglang_gpu_kernels.stand_in()


def _let_sparse_models_start():
    """SGLang chooses their cache and kernels by the GPU's generation, even where there is none."""
    from sglang.srt.arg_groups import model_hook

    as_on_hopper = mock.patch("torch.cuda.get_device_capability", lambda: (9, 0))
    model_hook.run_post_process_pass = as_on_hopper(model_hook.run_post_process_pass)


def act_as_on_a_gpu():
    """Lets a scheduler on the CPU have an fp8 pool, a prefill back end of SGLang's own, and drafts in pages."""
    from sglang.srt.mem_cache import allocation, kv_cache_configurator
    from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry, AttnForwardMethod

    platform = kv_cache_configurator.current_platform

    class NoCpu:
        is_cpu = mock.Mock(return_value=False)

        def __getattr__(self, name):
            return getattr(platform, name)

    kv_cache_configurator.current_platform = NoCpu()
    allocation.get_last_loc_triton = allocation.get_last_loc_torch
    torch.cuda.synchronize = lambda device=None: None  # an MTP layer calls it as it takes the target's embeddings
    # torch_native fails on keys that are expanded for each head.
    AttentionBackendRegistry.register("torch_native", lambda layer, batch: AttnForwardMethod.MLA)
