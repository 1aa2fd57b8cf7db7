"""Stock exports fit, equal their originals, and run."""

import pytest

from benchmarks.zoo import BY_ULTRALYTICS, CLASSIFIERS, WITH_GELU, WITH_HOST_TAIL, measure

IN_CI = ("resnet18", "resnet50", "mobilenet_v3_large", "yolov8n")
MODELS = [
    pytest.param(name, marks=pytest.mark.slow if name in IN_CI else pytest.mark.full)
    for name in CLASSIFIERS + WITH_HOST_TAIL
]


@pytest.mark.shared
@pytest.mark.parametrize("name", MODELS)
def test_a_stock_model(name, zoo):
    result = measure(zoo(name), allow_host=name in WITH_HOST_TAIL)
    parts = (1, 0) if name in CLASSIFIERS else (2, 2) if name == "yolo11n" else (1, 1)
    assert (result.loadables, result.host_parts) == parts
    assert result.fit.verdict == "yes"
    assert result.fit.dla_mac_fraction >= 0.98
    assert result.fit.added_macs < 0.1 * result.fit.macs
    assert result.proof.outputs_db >= 80
    assert result.fp16_db >= 25


@pytest.mark.shared
@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_GELU)
def test_a_gelu_network_is_one_loadable(name, zoo):
    result = measure(zoo(name), allow_host=False)
    assert (result.loadables, result.host_parts, result.fit.verdict) == (1, 0, "yes")
    assert [each.function for each in result.fit.approximations] == ["GELU"]
    assert result.proof.outputs_db >= 80
    assert result.fp16_db >= 25


@pytest.mark.shared
@pytest.mark.full
@pytest.mark.parametrize("name", BY_ULTRALYTICS)
def test_only_attention_and_decoding_are_left_to_the_host(name, zoo):
    result = measure(zoo(name), allow_host=True)
    attentions = 2 if name == "yolo26n" else 0
    assert (result.loadables, result.host_parts, result.fit.verdict) == (attentions + 1, attentions + 1, "yes")
    on_host = (1 - result.fit.dla_mac_fraction) * result.fit.macs
    assert on_host - attentions * 2 * 400 * 400 * (32 + 64) < 0.001 * result.fit.macs
    assert result.fp16_db >= 25
