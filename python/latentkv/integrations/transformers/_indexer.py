"""Has a sparse layer's indexer score its keys with latentkv. The model's own code still picks from the scores."""

import sys
from typing import Any

import torch
import transformers
from packaging.version import Version
from torch import Tensor

from latentkv.integrations.transformers._formats import check_index_format
from latentkv.integrations.transformers._index_keys import score_keys
from latentkv.integrations.transformers._models import NEWEST, OLDEST_FOR_SPARSE
from latentkv.integrations.transformers._stock import runs_stock_forward


def indexer_of(layer: Any) -> Any:
    """None for a dense layer, and for one that shares another's choice or attends all its compressed rows."""
    return getattr(getattr(layer, "compressor", layer), "indexer", None)


class Scoring:
    """Stands for the `forward` of the module that computes the scores. Making one checks, and changes nothing."""

    def __init__(self, indexer: Any, module: Any, format: str) -> None:
        check_index_format(format, indexer.head_dim)
        # This repeats a part of the model's arithmetic, and a trial can't tell a change in that from rounded keys.
        if Version(transformers.__version__) > Version(NEWEST):
            raise NotImplementedError(
                f"index_format is {format!r}, and transformers is {transformers.__version__}; it must be None, or "
                f"transformers {OLDEST_FOR_SPARSE} to {NEWEST}"
            )
        earlier = vars(module).get("forward")
        is_switched = isinstance(earlier, Scoring)  # so it has been checked, and no longer looks like the stock one
        if not is_switched and not (runs_stock_forward(indexer) and runs_stock_forward(module)):
            raise NotImplementedError(
                f"index_format is {format!r}, but the forward of the model's {type(indexer).__name__} has been "
                "replaced; it must be None"
            )
        self._module, self._format = module, format

    def attach(self) -> None:
        self._earlier_forward = vars(self._module).get("forward")  # accelerate's
        self._module.forward = self

    def detach(self) -> None:
        del self._module.forward
        if self._earlier_forward is not None:
            self._module.forward = self._earlier_forward

    def _stock_forward(self, *args: Any, **kwargs: Any) -> Tensor:
        result: Tensor = type(self._module).forward(self._module, *args, **kwargs)
        return result


class V4Scoring(Scoring):
    """DeepSeek V4 has a module for the scores alone, which gets the keys as the cache returns them."""

    def __init__(self, indexer: Any, format: str) -> None:
        super().__init__(indexer, indexer.scorer, format)

    def __call__(self, q: Tensor, keys: Tensor, hidden_states: Tensor) -> Tensor:
        if keys.dtype != torch.uint8:  # a step with no cache
            return self._stock_forward(q, keys, hidden_states)
        scorer = self._module
        weights = scorer.weights_proj(hidden_states).float() * (scorer.weights_scaling * scorer.softmax_scale)
        return score_keys(q, weights, keys, self._format)


class MlaScoring(Scoring):
    """DeepSeek V3.2 and GLM-5 compute the scores in the middle of the indexer, so this stands for all of it."""

    def __init__(self, indexer: Any, format: str) -> None:
        super().__init__(indexer, indexer, format)

    @torch.no_grad()
    def __call__(
        self,
        hidden_states: Tensor,
        q_resid: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor,
        cache: Any = None,
        **kwargs: Any,
    ) -> Tensor:
        if cache is None:
            return self._stock_forward(hidden_states, q_resid, position_embeddings, attention_mask, **kwargs)
        indexer = self._module
        model_code = _model_code(indexer)
        q = indexer.wq_b(q_resid).unflatten(-1, (indexer.n_heads, indexer.head_dim))
        q, keys = self._rotated(q, indexer.k_norm(indexer.wk(hidden_states))[:, :, None], *position_embeddings)
        keys = model_code.prepare_indexer_keys(keys[:, :, 0], attention_mask)
        packed = cache.update_compressed_states(keys, indexer.layer_idx, attention_mask, q.shape[1])

        weights = indexer.weights_proj(hidden_states.to(indexer.weights_proj.weight.dtype)).float()
        scores = score_keys(q, weights * (indexer.softmax_scale / indexer.n_heads**0.5), packed, self._format)
        chosen: Tensor = model_code.select_indexer_tokens(scores, attention_mask, indexer.index_topk)
        return chosen

    def _rotated(self, q: Tensor, keys: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """The first values of each head turn: in GLM-5 as adjacent pairs, in V3.2 as two halves."""
        model_code, width = _model_code(self._module), self._module.qk_rope_head_dim
        in_pairs = model_code.__name__.endswith("glm_moe_dsa")
        rotate = model_code.apply_rotary_pos_emb_interleave if in_pairs else model_code.apply_rotary_pos_emb
        q_rope, key_rope = rotate(q[..., :width], keys[..., :width], cos, sin, unsqueeze_dim=2)
        return torch.cat([q_rope, q[..., width:]], -1), torch.cat([key_rope, keys[..., width:]], -1)


def _model_code(indexer: Any) -> Any:
    """The module that defines the indexer's `forward`, which a subclass may have inherited."""
    return sys.modules[type(indexer).forward.__module__]
