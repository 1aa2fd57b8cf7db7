"""What `check` says of a split: whether it is worth building, what causes it, and on how much of a screen."""

import json

import onnx_ir as ir
import pytest

from dla_toolkit import DoesNotFitError, build_loadable, check
from tests.tiny import Tiny


def conv(net, x):
    return net.conv(x, 32, 3, pads=[1] * 4)


def attention(net, x):
    tokens = net.Reshape(x, [1, 32, -1])
    weights = net.Softmax(net.MatMul(net.Transpose(tokens, perm=[0, 2, 1]), tokens), axis=-1)
    return net.Reshape(net.MatMul(tokens, weights), list(x.shape))


def shattered(blocks):
    net = Tiny()
    x = conv(net, net.input(1, 32, 24, 24))
    for _ in range(blocks):
        x = conv(net, net.Atan(x))
    return net, net.Asinh(x)


def detector():
    net = Tiny()
    x = conv(net, net.input(1, 32, 24, 24))
    heads = [net.Reshape(net.conv(x, 8, strides=[step] * 2), [1, 8, -1]) for step in (1, 2, 4)]
    return net, net.Asinh(net.Atan(net.Concat(*heads, axis=2)))


def nearly_all_attention():
    net = Tiny()
    return net, attention(net, net.conv(net.input(1, 3, 24, 24), 32))


def proto(net, output):
    return ir.to_proto(net.model(output))


def test_next_to_nothing_on_dla_is_a_no(command):
    result = command(nearly_all_attention(), "--allow-host")
    assert result.exit_code == 1
    assert result.stdout.startswith("Verdict: no. Next to nothing")
    assert "Cause: attention" in result.stdout.splitlines()[1]
    assert "Next:" not in result.stderr
    report = json.loads(command(nearly_all_attention(), "--allow-host", "--json").stdout)
    assert (report["verdict"], report["fits_with_host"], report["poor_split"]) == ("no", False, True)
    assert not check(proto(*nearly_all_attention()), allow_host=True)
    assert "Fits" not in command(nearly_all_attention()).stdout


def test_such_a_model_is_built_only_on_request():
    model = proto(*nearly_all_attention())
    with pytest.raises(DoesNotFitError, match=r"(?s)Next to nothing.*attention.*no_check"):
        build_loadable(model, target="virtual", allow_host=True)
    assert build_loadable(model, target="virtual", allow_host=True, no_check=True).is_split


def test_a_poor_split_leads_with_its_cause_and_its_cost(command, caplog):
    report = check(proto(*shattered(6)), allow_host=True)
    cause, last = report.obstacles
    assert (bool(report), report.poor_split, report.loadables) == (True, True, 7)
    assert (cause.pattern, len(cause.nodes), cause.cuts, last.cuts) == ("Atan", 6, 6, 0)
    assert cause.host_ms > 6 * last.host_ms > 0
    first, second, *_ = lines = command(shattered(6), "--allow-host").stdout.splitlines()
    assert first.startswith("Fits, but poorly: 7 loadables")
    assert second.startswith("  Cause: Atan in 6 places")
    assert " ms " in second
    assert "7 of a core's 16 slots" in lines[3]
    build_loadable(proto(*shattered(6)), target="virtual", allow_host=True)
    assert any(record.levelname == "WARNING" and "Cause: Atan" in record.message for record in caplog.records)


def test_a_slow_decoding_is_not_blamed_for_many_loadables():
    net, y = shattered(6)
    report = check(proto(net, net.Sinh(net.Resize(y, None, [1.0, 1.0, 16.0, 16.0]))), allow_host=True)
    assert report.obstacles[0].pattern.startswith("the last layers")
    assert "the last layers" not in "".join(report.cause_lines)


def test_layers_that_find_no_slot_are_charged_to_the_cause():
    few, many = (check(proto(*shattered(blocks)), allow_host=True).obstacles[0] for blocks in (15, 30))
    assert (few.cuts, many.cuts, len(many.nodes)) == (15, 15, 30)
    assert many.host_ms > 2 * few.host_ms


def test_a_detector_opens_with_the_option_that_it_needs(command):
    result = command(detector())
    assert result.exit_code == 1
    assert result.stdout.startswith("Fits with --allow-host: 1 loadable and 1 host part")
    assert "--allow-host" in result.stderr.splitlines()[-1]
    assert "[operator]" not in result.stdout
    assert "[operator]" in command(detector(), "--verbose").stdout
    report = check(proto(*detector()))
    assert (report.verdict, report.fits_with_host, report.poor_split, len(report.obstacles)) == ("no", True, False, 1)


@pytest.mark.parametrize("arguments", [(), ("--allow-host",), ("--as-is",)])
def test_many_findings_fit_a_screen(command, arguments):
    net = Tiny()
    x = net.input(1, 32, 24, 24)
    for operator in ("Atan", "Asinh", "Sinh", "Cosh", "Tan", "Floor", "Ceil", "Round", "Sign", "Exp", "Sqrt", "Asin"):
        x = getattr(net, operator)(conv(net, x))
    assert len(command((net, x), *arguments).stdout.splitlines()) <= 30
