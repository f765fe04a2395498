"""What the graph compiler makes of whole models, read from their kernels."""

import pytest
import torch
import transformers
from assembler import assemble
from small_models import build, logits_of, tokens

import emmy
import emmy.torch
from emmy.bench.harness.workloads import GEMMA
from emmy.ir.ops import Copy, Dot

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
_OF_SPLITS = {"sum_splits", "combine"}


@pytest.mark.parametrize("name", ["llama", *(pytest.param(name, marks=pytest.mark.long) for name in ("gemma", "gpt2"))])
def test_a_dense_layer_is_at_most_eight_launches(name, monkeypatch):
    seen, call = [], emmy.Kernel.__call__
    monkeypatch.setattr(emmy.Kernel, "__call__", lambda it, *a, **k: seen.append(it.__name__) or call(it, *a, **k))

    def counts(layers):
        kinds = {"layer_types": ["sliding_attention"] * (layers - 1) + ["full_attention"]} if name == "gemma" else {}
        model = emmy.torch.accelerate(build(name, num_hidden_layers=layers, **kinds))
        cache = transformers.DynamicCache(config=model.config)
        for call_number, length in enumerate((6, 1, 1)):
            seen.clear()
            logits_of(model, tokens(1, length), [length], cache=cache)
            if call_number != 1:  # the first step also copies the cache, once for the whole run of steps
                yield sum(kernel not in _OF_SPLITS for kernel in seen)

    with emmy.options(device="cpu"):
        for fewer, more in zip(list(counts(2)), counts(3), strict=True):
            assert 4 <= more - fewer <= 8


@pytest.mark.parametrize("length", [512, *(pytest.param(length, marks=pytest.mark.long) for length in (1, 2048))])
@torch.no_grad()
def test_every_product_of_gemma_has_tma_and_hybrid_sums_on_an_rtx_5090(length):
    """A layer of each kind, at the 12B model's sizes."""
    kinds = ["sliding_attention", "full_attention"]
    with torch.device("meta"):
        config = transformers.Gemma4UnifiedTextConfig(**GEMMA, num_hidden_layers=2, layer_types=kinds)
        model = transformers.Gemma4UnifiedForCausalLM(config).half().eval()
        ids = torch.zeros(1, length, dtype=torch.long)
    with emmy.options(device="cpu", target="sm_120", accumulate="hybrid"):
        graph = emmy.torch.explain(model, ids, use_cache=False)
    assert not graph.fallbacks

    products = 0
    for kernel in graph.kernels:
        dots = [dot for dot in kernel.program("select_products").ops(Dot) if dot.x.dtype is emmy.f16]
        scores = 1 if kernel.name == "attend" else 0
        assert [dot.accumulate for dot in dots] == ["fp32"] * scores + ["hybrid"] * (len(dots) - scores), kernel.name
        copies = [copy.instruction.name for copy in kernel.program().ops(Copy)]
        assert copies.count("TMA") > len(dots) or not dots, kernel.explain()
        assert "through registers" not in kernel.explain()
        products += len(dots)
    assert products == 2 * (7 + 2) - 1 + 1  # the global layer has no `v_proj`, and there is the head
    assert {it.name: faults for it in graph.kernels if (faults := assemble(it.ptx).faults())} == {}
