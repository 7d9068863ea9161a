"""The fixtures of the transformers tests, which each of their files loads as a plugin."""

import warnings

import pytest
import torch

import latentkv as lkv


@pytest.fixture
def inference():
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "latentkv leaves")
        warnings.filterwarnings("ignore", "`past_key_values` is deprecated")  # it is the name that all releases take
        yield


@pytest.fixture
def kernel_calls(monkeypatch):
    calls = []

    def counted(function):
        return lambda q, cache, *rest, **options: calls.append(cache.format) or function(q, cache, *rest, **options)

    for name in ("decode", "sparse_decode"):
        monkeypatch.setattr(lkv, name, counted(getattr(lkv, name)))
    return calls
