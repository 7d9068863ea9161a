"""The examples that use transformers."""

import pytest
import torch

from adapter_tools import run_example
from transformers_tools import BOUNDS, SMALL, build, transformers

pytest_plugins = ["transformers_fixtures"]
pytestmark = pytest.mark.usefixtures("inference")


def test_the_timing_example(capsys):
    run_example("transformers_decode.py", "--context", 32, "--heads", 2, "--steps", 1)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [row[0] for row in rows] == ["stock", "bf16", "fp8", "mxfp4"]
    assert float(rows[1][-1].rstrip("%")) < 100 * BOUNDS[torch.bfloat16]


def quality_table(model, folder, capsys, *options):
    """Each row's KL divergence."""
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(number): number for number in range(96)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    model.save_pretrained(folder)
    (folder / "text").write_text(" ".join(map(str, range(96))))

    run_example("format_quality.py", folder, folder / "text", "--passages", 2, "--device", "cpu", *options)
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if "±" in line]
    return {row[0]: float(row[1]) for row in rows}


def test_the_quality_example(tmp_path, capsys):
    divergence = quality_table(build(dtype=torch.float32), tmp_path, capsys)
    assert 0 == divergence["unrounded"] < divergence["bf16"] < divergence["fp8"] < divergence["mxfp4"]
    assert divergence["fp8_ds_mla"] < divergence["mxfp4_rope16"]
    assert "fp8_ds_v4" not in divergence


def test_the_quality_example_on_a_stand_in(tmp_path, capsys):
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, head_dim=48))
    divergence = quality_table(model, tmp_path, capsys, "--stand-in")
    # A value that came back in another's place would cost far more than fp16's rounding does.
    assert divergence["fp16"] < 1e-6 < divergence["fp8"] < divergence["mxfp4_rope16"] < divergence["mxfp4"]
    values_only = quality_table(model, tmp_path, capsys, "--stand-in", "--keep-keys", "--formats", "mxfp4")
    assert 0 < values_only["mxfp4"] < divergence["mxfp4"]
