"""Stands in for SGLang's CUDA kernel packages where they are not installed. None of the stand-ins attends.

The layers around attention run as plain PyTorch, and SGLang's Triton kernels and graph runners as they are.
"""

import importlib.abc
import importlib.machinery
import os
import sys
import types

import torch

import sglang_cpu_kernels

PACKAGES = ("sgl_kernel", "deep_gemm")


class Absent(types.ModuleType):
    """Any name imports, and raises when called."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Absent(f"{self.__name__}.{name}")

    def __call__(self, *args, **kwargs):
        raise NotImplementedError(f"{self.__name__} has no stand-in")


class Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in PACKAGES:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return Absent(spec.name)

    def exec_module(self, module):
        pass


def stand_in():
    os.environ.update(
        SGLANG_FORCE_FUSED_OP_BACKEND="torch",
        SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK="1",
        SGLANG_ENABLE_JIT_DEEPGEMM="0",
        TORCHDYNAMO_DISABLE="1",
    )
    sys.meta_path.append(Importer())
    import deep_gemm
    import sgl_kernel.utils

    deep_gemm.get_num_sms = lambda: torch.cuda.get_device_properties().multi_processor_count
    sgl_kernel.utils.is_arch_support_pdl = lambda: False
    sgl_kernel.weak_ref_tensor = lambda tensor: tensor
    _avoid_nvcc()


def _avoid_nvcc():
    """SGLang builds these kernels at their first use, which needs a CUDA toolkit and takes longer than the session."""
    from sglang.kernels.ops.kvcache import set_mla_kv_buffer
    from sglang.kernels.ops.layernorm import fused_eh_norm
    from sglang.kernels.ops.memory import small_field_copy
    from sglang.kernels.ops.sampling import argmax_jit, softmax_jit
    from sglang.kernels.ops.speculative import tree

    def norm_and_join(embeddings, hidden, embedding_weight, hidden_weight, eps):
        pairs = (embeddings, embedding_weight), (hidden, hidden_weight)
        return torch.cat([torch.rms_norm(x, weight.shape, weight, eps) for x, weight in pairs], -1)

    fused_eh_norm.fused_eh_norm = norm_and_join
    small_field_copy._KERNEL_OK = False
    argmax_jit.can_argmax = softmax_jit.can_softmax = set_mla_kv_buffer.can_use_set_mla_kv_buffer = lambda *args: False
    tree.verify_tree_greedy = sglang_cpu_kernels.verify_tree_greedy_cpu
