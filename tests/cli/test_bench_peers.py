"""The calls to other libraries, against stand-ins that have their signatures and compute attention plainly.

These show that each argument goes where it should. They can't show that a real release still takes it.
"""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import latentkv as lkv
from latentkv.bench import tables
from latentkv.bench.cases import Case
from latentkv.bench.clock import Clock
from latentkv.bench.indexer import IndexInputs
from latentkv.bench.inputs import Inputs
from latentkv.bench.peers import PEERS, installed_peers
from latentkv.bench.report import SuiteReport
from latentkv.bench.runner import Runner
from latentkv.compat import aiter, deep_gemm, flash_mla

CPU = torch.device("cpu")
BY_NAME = {peer.name: peer for peer in PEERS if (peer.name, peer.kind) != ("PyTorch", "index")}
V4 = Case.of((700, 70), "fp8_ds_v4", heads=8, topk=128, window_format="fp8_ds_v4")


def attend(q, cache, tables, lengths, scale, causal):
    """q [batch, q_len, heads, 576] over cache [pages, page_size, 576]."""
    assert lengths.dtype == tables[0].dtype == torch.int32
    outs = []
    for queries, pages, length in zip(q.float(), tables, lengths.tolist(), strict=True):
        rows = cache[pages.long()].flatten(0, 1).float()
        for token, query in enumerate(queries):
            seen = rows[: length - len(queries) + token + 1 if causal else length]
            outs.append((query @ seen.T * scale).softmax(-1) @ seen[:, :512])
    return torch.stack(outs).bfloat16()


class FlashMLA:
    @staticmethod
    def get_mla_metadata(cache_seqlens, num_q_tokens_per_head_k, num_heads_k):
        return (len(cache_seqlens), num_q_tokens_per_head_k, num_heads_k), None

    @staticmethod
    def flash_mla_with_kvcache(
        q, k_cache, block_table, cache_seqlens, head_dim_v, plan, num_splits, *, softmax_scale, causal
    ):
        assert plan == (q.shape[0], q.shape[1] * q.shape[2], 1)
        assert (k_cache.shape[1:], head_dim_v, num_splits) == ((64, 1, 576), 512, None)
        return attend(q, k_cache[:, :, 0], block_table, cache_seqlens, softmax_scale, causal), None


class FlashInferWrapper:
    def __init__(self, float_workspace_buffer):
        assert float_workspace_buffer.nbytes == 128 << 20

    def plan(
        self,
        qo_indptr,
        kv_indptr,
        kv_indices,
        kv_len_arr,
        num_heads,
        head_dim_ckv,
        head_dim_kpe,
        page_size,
        causal,
        sm_scale,
        q_data_type,
        kv_data_type,
    ):
        assert qo_indptr.dtype == kv_indptr.dtype == torch.int32
        assert q_data_type == kv_data_type == torch.bfloat16
        self.shapes = [(qo_indptr[-1], num_heads, head_dim_ckv), (page_size, head_dim_kpe)]
        self.rest = (kv_indices.split(kv_indptr.diff().tolist()), kv_len_arr, sm_scale, causal)

    def run(self, q_nope, q_pe, ckv_cache, kpe_cache):
        assert [q_nope.shape, kpe_cache.shape[1:]] == self.shapes
        q = torch.cat([q_nope, q_pe], -1).unflatten(0, (len(self.rest[1]), -1))
        return attend(q, torch.cat([ckv_cache, kpe_cache], -1), *self.rest)


class FlashAttention:
    @staticmethod
    def get_scheduler_metadata(
        batch_size,
        max_seqlen_q,
        max_seqlen_k,
        num_heads_q,
        num_heads_kv,
        headdim,
        cache_seqlens,
        *,
        headdim_v,
        page_size,
        causal,
        num_splits,
    ):
        assert max_seqlen_k >= cache_seqlens.max()
        return (
            (batch_size, max_seqlen_q, num_heads_q, headdim),
            (page_size, num_heads_kv, headdim_v),
            causal,
            num_splits,
        )

    @staticmethod
    def flash_attn_with_kvcache(
        q, k_cache, v_cache, *, qv, cache_seqlens, page_table, softmax_scale, causal, scheduler_metadata, num_splits
    ):
        assert scheduler_metadata == (q.shape, v_cache.shape[1:], causal, num_splits)
        cache = torch.cat([v_cache, k_cache], -1)[:, :, 0]
        return attend(torch.cat([qv, q], -1), cache, page_table, cache_seqlens, softmax_scale, causal)


class VLLM:
    @staticmethod
    def mla_decode_kvcache_cpu(out, query, kv_cache, scale, block_tables, seq_lens):
        assert kv_cache.shape[1:] == (16, 576)
        out.copy_(attend(query[:, None], kv_cache, block_tables, seq_lens, scale, False))


STAND_INS = {
    "FlashMLA": FlashMLA,
    "FlashInfer": SimpleNamespace(BatchMLAPagedAttentionWrapper=FlashInferWrapper),
    "FA3": FlashAttention,
    "vLLM": VLLM,
}


def run_with(name, module, case, monkeypatch):
    monkeypatch.setitem(sys.modules, BY_NAME[name].module, module)
    return Runner(Clock(CPU, cold_bytes=0, seconds=0), [BY_NAME[name]]).run(case)


@pytest.mark.parametrize(("name", "q_len"), [(n, q) for n in STAND_INS for q in (1, 3) if (n, q) != ("vLLM", 3)])
def test_a_peer_is_given_the_same_job(name, q_len, monkeypatch):
    case = Case((70, 5, 130), "mxfp4", heads=4, q_len=q_len, page_size=8)
    theirs = run_with(name, STAND_INS[name], case, monkeypatch).peers[name]
    assert theirs.us, theirs.note
    assert theirs.error < 4e-3


@pytest.mark.parametrize(
    "case", [Case((70, 70)), Case((70, 70), q_len=3), Case((70, 0, 9), q_len=2)], ids=lambda c: c.name
)
def test_every_pytorch_variant_is_right(case):
    inputs = Inputs(case, CPU, copies=2)
    errors = {name: inputs.error(calls[-1]()) for name, calls in BY_NAME["PyTorch"].variants(torch, inputs)}
    assert len(errors) == 6
    for name, error in errors.items():
        assert error < (1e-5 if "fp32" in name else 2e-2), name


def test_vllm_on_amx_is_given_the_same_job(monkeypatch):
    def cpu_mla_decode(q, keys, values, out, key, value, loc, partials, slots, requests, lengths, scale, *extras):
        assert (key, value, loc, *extras) == (None, None, None, 0.0, False, 0, None, None)
        assert (values.data_ptr(), values.shape[1:]) == (keys.data_ptr(), (1, 512))
        assert partials.shape == (2, 16, 2, 513)
        out.copy_(attend(q[:, None], keys, slots[requests], lengths.int(), scale, False))

    monkeypatch.setattr(lkv, "system_info", lambda: {"cpu": {"available": ["amx"]}})
    ops = SimpleNamespace(cpu_mla_decode=cpu_mla_decode, mla_decode_kvcache_cpu=crash)
    theirs = run_with("vLLM", ops, Case((1100, 5)), monkeypatch).peers["vLLM"]
    assert theirs.note == "its AMX kernel"
    assert theirs.error < 4e-3


@pytest.mark.parametrize("own_fp8", [torch.float8_e4m3fn, torch.float8_e4m3fnuz], ids=["gfx950", "gfx942"])
@pytest.mark.parametrize("format", ["mxfp4", "fp8", "fp8_fnuz"])
def test_aiter_is_given_the_same_job_in_the_gpus_own_fp8(monkeypatch, format, own_fp8):
    """The adapter, which has aiter's signatures, stands in for it."""
    monkeypatch.setitem(sys.modules, "aiter", aiter)
    monkeypatch.setattr(aiter, "dtypes", SimpleNamespace(fp8=own_fp8))
    peer, mla = BY_NAME["aiter"], mock.Mock(wraps=aiter.mla)
    inputs = Inputs(peer.nearest_case(Case((70, 5, 130), format, q_len=3)), CPU, copies=2)
    errors = [inputs.error(calls[-1]()) for _, calls in peer.variants(mla, inputs)]
    assert max(errors) < (4e-3 if format == "mxfp4" else 5e-2)
    plain, persistent = mla.mla_decode_fwd.call_args_list
    assert {tensor.dtype for tensor in plain.args[:2]} == {torch.bfloat16 if format == "mxfp4" else own_fp8}
    assert "work_meta_data" not in plain.kwargs
    assert persistent.kwargs["work_info_set"].shape[1] == 8
    assert not persistent.kwargs["work_indptr"].any()  # as the adapter's plan leaves it


def test_flash_mla_is_given_both_of_v4s_caches_and_the_sink(monkeypatch):
    theirs = run_with("vLLM FlashMLA", flash_mla, V4, monkeypatch).peers["vLLM FlashMLA"]
    assert theirs.us, theirs.note
    assert theirs.error < 8e-3


@pytest.mark.parametrize(("format", "topk"), [("mxfp4_index", None), ("fp8_index", 16)])
def test_deep_gemm_and_vllms_top_k_are_given_the_same_job(monkeypatch, format, topk):
    """The adapter, which has DeepGEMM's signatures, stands in for it."""

    def top_k(scores, ends, out, workspace, k, longest):
        assert workspace.nbytes == 1 << 20
        out.copy_(scores.masked_fill(torch.arange(longest) >= ends[:, None], -torch.inf).topk(k).indices)

    def per_row(scores, next_n, lengths, out, rows, stride0, stride1, k):
        assert (next_n, rows, (stride0, stride1)) == (1, len(scores), scores.stride())
        top_k(scores, lengths[:, 0], out, torch.empty(1 << 18), k, scores.shape[1])

    def to_slots(requests, table, positions, *, BLOCK_SIZE, NUM_TOPK_TOKENS):
        assert positions.shape[1] == NUM_TOPK_TOKENS
        return table[requests].gather(1, positions.long() // BLOCK_SIZE) * BLOCK_SIZE + positions % BLOCK_SIZE

    sparse_utils = SimpleNamespace(triton_convert_req_index_to_global_index=to_slots)
    monkeypatch.setitem(sys.modules, "vllm.v1.attention.backends.mla.sparse_utils", sparse_utils)
    monkeypatch.setitem(sys.modules, "vllm._custom_ops", SimpleNamespace(top_k_per_row_decode=per_row))
    monkeypatch.setattr(torch.ops, "_C", SimpleNamespace(persistent_topk=top_k, cooperative_topk=top_k), raising=False)
    peer = BY_NAME["DeepGEMM"]
    inputs = IndexInputs(peer.nearest_case(Case.of((200, 70), format, heads=32, q_len=3, topk=topk)), CPU, copies=2)
    errors = [inputs.error(calls[-1]()) for _, calls in peer.variants(deep_gemm, inputs)]
    assert len(errors) == (3 if topk else 1)
    assert max(errors) < 2e-3


def test_a_suite_without_peers_leaves_them_to_one_that_has_them():
    runner = Runner(Clock(CPU, cold_bytes=0, seconds=0), installed_peers("cpu"))
    case = Case.of((70, 70), "fp8_index")
    alone, beside = runner.run(case, with_peers=False), runner.run(case)
    assert (alone.peers, alone.us) == ({}, beside.us)
    assert beside.peers["PyTorch"].us > 0


def crash(*_):
    raise AssertionError("no kernel for this card\nand a long trace")


@pytest.mark.parametrize(
    ("module", "note"),
    [
        (None, "ModuleNotFoundError"),
        (SimpleNamespace(mla_decode_kvcache_cpu=crash), "AssertionError: no kernel for this card"),
        (SimpleNamespace(mla_decode_kvcache_cpu=lambda out, *_: out.zero_()), "its output is wrong"),
    ],
)
def test_a_failing_peer_is_reported_in_its_column(module, note, monkeypatch):
    result = run_with("vLLM", module, Case((70,)), monkeypatch)
    assert result.status == "ok"
    table = tables.results_table(SuiteReport("custom", "", [result], []), [result], "cpu")
    assert table.rows[0][table.header.index("vLLM")] == "failed"
    assert table.notes[0].startswith(f"vLLM failed: {note}")


@pytest.mark.parametrize(
    ("name", "format", "topk", "theirs"),
    [
        ("vLLM FlashMLA", "fp8", None, "fp8"),
        ("vLLM FlashMLA", "mxfp4", None, "bf16"),
        ("vLLM FlashMLA", "fp8_ds_mla", None, "bf16"),
        ("vLLM FlashMLA", "fp8_ds_mla", 64, "fp8_ds_mla"),
        ("vLLM FlashMLA", "fp8", 64, None),
        ("vLLM FA3", "fp8", None, "bf16"),
        ("vLLM FA3", "bf16", 64, None),
    ],
)
def test_a_peer_reads_our_format_where_it_can(name, format, topk, theirs):
    case = Case((70,), format, topk=topk)
    assert BY_NAME[name].nearest_case(case) == (theirs and Case((70,), theirs, topk=topk))


@pytest.mark.parametrize("name", ["vLLM FlashMLA", "vLLM FA3"])
def test_the_kernels_in_vllm_are_given_the_same_job(name, cuda):
    peer = BY_NAME[name]
    pytest.importorskip(peer.module)
    runner = Runner(Clock(torch.device(cuda), cold_bytes=0, seconds=0), [peer])
    cases = [Case((700, 70), format, q_len=2) for format in peer.formats]
    cases += [Case.of((700, 70), format, q_len=2, topk=128) for format in peer.sparse_formats]
    for case in cases + [V4] * ("fp8_ds_v4" in peer.sparse_formats):
        theirs = runner.run(case).peers[name]
        assert theirs.us, theirs.note


def test_only_installed_peers_get_a_column(tmp_path, monkeypatch):
    (tmp_path / "flash_mla.py").touch()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert [peer.name for peer in installed_peers("cuda")] == ["PyTorch", "FlashMLA"]
    assert [peer.name for peer in installed_peers("hip")] == ["PyTorch", "PyTorch"]  # for decode, and the indexer
    assert [peer.name for peer in installed_peers("cpu")] == ["PyTorch", "PyTorch"]
