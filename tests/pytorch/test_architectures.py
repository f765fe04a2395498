"""An accelerated model gives the stock model's answer, and its report says whether Emmy's attention ran."""

import architectures
import pytest
from huggingface_hub import constants

import emmy.torch.hugging_face

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.sampled(3)]


@pytest.fixture(autouse=True)
def offline_on_the_cpu(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)  # some configurations would fetch a backbone's
    with emmy.options(device="cpu"):
        yield


@pytest.mark.parametrize(
    ("kind", "attention", "stable_calls"),
    [
        # It hides all but its top keys only under the names "sdpa" and "eager". The stock model is often unstable.
        ("deepseek_v32", "sdpa", 4),
        ("doge", "eager", 8),  # it merges the mask into one of its own
        ("doge", "sdpa", 8),  # and on transformers 5.17 it is not causal without one
        ("paligemma", "sdpa", 8),  # it is causal where transformers builds a mask, and not otherwise
        ("t5", "sdpa", 8),  # it has a position bias, and attends to an encoder
    ],
)
def test_models_that_do_more_with_their_masks(kind, attention, stable_calls):
    outcome = architectures.examine(kind, attention)
    assert outcome.calls >= stable_calls and outcome.faults == []


def test_fused_attention_is_reported_under_any_name():
    assert architectures.examine("gemma4_unified_text", "eager")[1:] == (True, set(), [])


def test_the_comparison_notices_a_dropped_mask(monkeypatch):
    monkeypatch.setattr(emmy.torch.hugging_face, "_is_band", lambda *_: True)
    assert any("left padding: off by" in fault for fault in architectures.examine("opt", "sdpa").faults)


SHARDS = 8  # so that the workers share the sweep


@pytest.mark.long
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_architecture(attention, shard, capsys):
    kinds = list(architectures.classes())[shard::SHARDS]
    outcomes = [outcome for kind in kinds if (outcome := architectures.examine(kind, attention))]
    accelerated = sum(outcome.is_accelerated for outcome in outcomes)
    whole = sum(not outcome.obstacles for outcome in outcomes)
    with capsys.disabled():
        print(
            f"\nWith {attention}, {len(outcomes)} of {len(kinds)} architectures run at a tiny size, in "
            f"{sum(outcome.calls for outcome in outcomes)} calls. Attention is Emmy's in {accelerated}, "
            f"and left alone in {len(outcomes) - accelerated}. {whole} are fused with no fallback."
        )
    assert not (faults := [fault for outcome in outcomes for fault in outcome.faults]), "\n".join(faults)
    assert len(outcomes) >= 200 / SHARDS
    assert accelerated >= 150 / SHARDS or attention == "eager"
    assert whole >= len(outcomes) / 3
