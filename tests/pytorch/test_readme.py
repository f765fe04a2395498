"""The README's `generate`, on a small checkpoint that is saved as Gemma 4 12B's is."""

import pytest
import tokenizers
import torch
import transformers
from small_models import VOCABULARY, build
from test_docs import ROOT, run_page


@pytest.mark.parametrize("name", ["gemma", "multimodal gemma"])
def test_gemma_generates_on_the_fused_path(name, tmp_path, launches, capsys):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    build(name, torch.bfloat16).save_pretrained(tmp_path)

    text = run_page(ROOT / "README.md")["generate"](tmp_path, "w11 w12 w13", tokens=3)

    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    expected = stock.generate(torch.tensor([[11, 12, 13]]), max_new_tokens=3)[0]
    assert text.split() == [f"w{i}" for i in expected]
    assert launches[:2] == [3, 1]
    assert "Left" not in capsys.readouterr().out
