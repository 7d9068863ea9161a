"""flashinfer.mla."""

from latentkv.compat.flashinfer._metadata import MLAPlanMetadata
from latentkv.compat.flashinfer._wrapper import BatchMLAPagedAttentionWrapper
from latentkv.compat.flashinfer.decode import trtllm_batch_decode_with_kv_cache_mla

__all__ = ["BatchMLAPagedAttentionWrapper", "MLAPlanMetadata", "trtllm_batch_decode_with_kv_cache_mla"]
