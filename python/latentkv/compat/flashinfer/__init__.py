"""FlashInfer's MLA wrapper, under both of its paths."""

from latentkv.compat.flashinfer import mla
from latentkv.compat.flashinfer.mla import BatchMLAPagedAttentionWrapper

__all__ = ["BatchMLAPagedAttentionWrapper", "mla"]
