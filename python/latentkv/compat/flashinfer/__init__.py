"""FlashInfer's MLA calls, under FlashInfer's module paths."""

from latentkv.compat.flashinfer import decode, mla
from latentkv.compat.flashinfer.mla import BatchMLAPagedAttentionWrapper

__all__ = ["BatchMLAPagedAttentionWrapper", "decode", "mla"]
