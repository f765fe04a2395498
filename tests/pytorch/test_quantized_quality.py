"""SmolLM2-135M, quantised by each format's own package, has that package's perplexity. The model is 270 MB."""

import re
from pathlib import Path

import pytest
import torch
import transformers
from checkpoints import preset, save_compressed, save_fine_grained_fp8, save_gguf

import emmy
import emmy.torch
from emmy.evaluation import samples, scoring
from emmy.evaluation.estimates import perplexity
from emmy.evaluation.formats import Line

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore")]
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def compressed(name, **changes):
    def save(model, folder):
        plain = save_compressed(model, folder, preset(name, **changes))
        if "FP4" in name:  # which it expands to bf16 in any model
            return plain.float()
        # With compressed-tensors' own layers, which also round activations where the scheme does.
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    return save


def gguf(kind):
    return lambda model, folder: save_gguf(
        model, folder / "model.gguf", "llama", lambda name: "Q8_0" if "embd" in name else kind
    )


# Its width, 576, is no multiple of 128.
FORMATS = {
    "W4A16, groups of 32": compressed("W4A16", group_size=32),
    "W4A16, groups of 64": compressed("W4A16", group_size=64),
    "W4A16, groups of 32, asymmetric": compressed("W4A16_ASYM", group_size=32),
    "W8A8": compressed("W8A8"),
    "FP8, row scales": compressed("FP8_DYNAMIC"),
    "NVFP4": compressed("NVFP4A16"),
    "MXFP4": compressed("MXFP4A16"),
    "Fine-grained FP8": lambda model, folder: save_fine_grained_fp8(model, folder, [128, 128]),
    "Q8_0": gguf("Q8_0"),
    "Q4_0": gguf("Q4_0"),
}


def original():
    try:
        return transformers.AutoModelForCausalLM.from_pretrained(NAME)
    except OSError as error:
        pytest.skip(f"{NAME} could not be fetched: {error}")


@pytest.mark.parametrize("format", FORMATS)
def test_perplexity_is_within_a_standard_error_of_the_packages(tmp_path, format):
    reference = FORMATS[format](original(), tmp_path)
    manual = (Path(__file__).parents[2] / "docs/runtime.md").read_text(encoding="utf-8")
    prose = " ".join(re.findall(r"^[A-Z][a-z]+ .*", manual, re.MULTILINE))
    windows = samples.windows([Line("the manual", prose)], transformers.AutoTokenizer.from_pretrained(NAME), 32)[:8]
    with emmy.options(device="cpu"):
        model = emmy.torch.load(tmp_path, dtype=torch.float16, progress=False)
        ours, theirs = (perplexity(scoring.score(one, windows, 256, format)).estimate() for one in (model, reference))
    assert not emmy.torch.report(model).left
    assert abs(ours.value - theirs.value) < theirs.error
    # Rounding activations is chaotic on so few tokens: PyTorch's own figure moves by 4% if 127 becomes 127.01.
    if not model.model.layers[0].mlp.up_proj.quantized_weight.quantize_inputs:
        assert ours.value == pytest.approx(theirs.value, rel=0.005)
