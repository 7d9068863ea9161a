"""The examples that use transformers."""

import pytest
import torch

from adapter_tools import run_example
from transformers_tools import BOUNDS, build, transformers

pytest_plugins = ["transformers_fixtures"]
pytestmark = pytest.mark.usefixtures("inference")


def test_the_timing_example(capsys):
    run_example("transformers_decode.py", "--context", 32, "--heads", 2, "--steps", 1)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [row[0] for row in rows] == ["stock", "bf16", "fp8", "mxfp4"]
    assert float(rows[1][-1].rstrip("%")) < 100 * BOUNDS[torch.bfloat16]


def test_the_quality_example(tmp_path, capsys):
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(number): number for number in range(96)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    build().save_pretrained(tmp_path)
    (tmp_path / "text").write_text(" ".join(map(str, range(96))))

    run_example("format_quality.py", tmp_path, tmp_path / "text", "--prompt", 24, "--steps", 8)
    divergence = {line[:14].strip(): float(line[14:24]) for line in capsys.readouterr().out.splitlines()[1:]}
    assert 0 <= divergence["stock bf16"] < divergence["fp8"] < divergence["mxfp4"]
    assert divergence["fp8_ds_mla"] < divergence["mxfp4_rope16"]
