"""A forked child inherits OpenMP's record of its threads, but not the threads."""

import subprocess
import sys

import pytest

from harness.spec import needs_the_cpu

PROGRAM = """
import multiprocessing, sys
import numpy as np
import torch

torch.set_num_threads(2)
kv = np.random.default_rng(0).standard_normal((4096, 576), np.float32)

def work(_):
    import latentkv as lkv

    lkv.set_threads(2)
    return lkv.decode(kv[:16][None], lkv.quantize(kv, "fp8"), sm_scale=0.1, kv_indptr=np.array([0, 4096]))

if sys.argv[1] == "latentkv":
    work(0)
else:
    torch.from_numpy(kv).exp()
with multiprocessing.get_context("fork").Pool(1) as pool:
    results = pool.map_async(work, range(2)).get(60)
assert all(np.array_equal(result, work(0)) for result in results)
"""


@needs_the_cpu
@pytest.mark.parametrize("first_user_of_threads", ["latentkv", "torch"])
def test_a_child_gets_the_parents_result(first_user_of_threads):
    subprocess.run([sys.executable, "-c", PROGRAM, first_user_of_threads], check=True)
