import json
import logging
import shlex
from pathlib import Path

import pytest

from dla_toolkit import Loadable, prepare
from dla_toolkit.cli.commands import bench
from dla_toolkit.cli.commands.compile import build_loadable
from dla_toolkit.cli.trtexec import SPELLINGS
from tests import models
from tests.command import refusal, toolkit, toolkit_json
from tests.quantize import nets


def parsed(command, line):
    return command.make_context("command", line.split()).params


def test_a_build_line_means_what_ours_does():
    theirs = (
        "--onnx=m.onnx --saveEngine=m.bin --useDLACore=1 --buildDLAStandalone --fp16 --int8 --calib=c --directIO "
        "--inputIOFormats=int8:chw32,int8:chw32 --outputIOFormats=fp16:chw16 --shapes='x:0':1x3x8x8,y:1x2 "
        "--memPoolSize=dlaSRAM:0.5,dlaLocalDRAM:1G --timingCacheFile=t --layerPrecisions=a*:fp16 --sparsity=enable "
        "--precisionConstraints=obey --profilingVerbosity=detailed --skipInference"
    )
    ours = (
        "m.onnx -o m.bin --precision int8 --calibration-cache c --input-format int8:chw32 --output-format fp16:chw16 "
        "--shape x:0:1x3x8x8 --shape y:1x2 --sram 512KiB --local-dram 1GiB --timing-cache t --layer-precision a*:fp16 "
        "--sparse"
    )
    assert parsed(build_loadable, theirs) == parsed(build_loadable, ours)


def test_values_may_follow_a_space():
    line = "--onnx=m.onnx --saveEngine=m.bin --useDLACore=1 --threads=2 --warmUp=5 --calib=c --int8 --device=virtual"
    assert parsed(bench.command, line.replace("=", " ")) == parsed(bench.command, line)
    assert "needs a value" in refusal("build-loadable", "--saveEngine", "--fp16")
    assert "picks a GPU" in refusal("bench", "m.dla", "--device", "0")


def test_the_half_of_a_line_that_does_not_apply_is_ignored_with_a_notice(capsys):
    timing = "--iterations=500 --warmUp=1000 --useSpinWait --separateProfileRun --threads"
    assert parsed(build_loadable, f"-o m {timing}") == parsed(build_loadable, "-o m")
    assert parsed(bench.command, "--loadEngine=m --int8 --calib=c --shapes=x:1x3") == parsed(bench.command, "m")
    assert capsys.readouterr().err.count("has no effect") == 8


def test_a_layers_own_name_beats_a_pattern_wherever_it_stands():
    assert parsed(build_loadable, "-o m --layerPrecisions=a:int8,*:fp16")["layer_precision"] == ["*:fp16", "a:int8"]
    assert parsed(build_loadable, "-o m --layerPrecisions=a:fp32 --allow-host")["layer_precision"] == ["a:fp32"]


def test_a_timing_line_means_what_ours_does():
    theirs = (
        "--loadEngine=m --useDLACore=1 --warmUp=5 --avgRuns=4 --useSpinWait --exportTimes=t --infStreams=2 --threads"
    )
    ours = "m --core 1 --warm-up 5 --avg-runs 4 --spin-wait --export-times t --streams 2 --threads 2"
    assert parsed(bench.command, theirs) == parsed(bench.command, ours)


@pytest.mark.parametrize(
    "argument",
    [
        *(name for name, meaning in SPELLINGS.items() if isinstance(meaning, str)),
        "--layerPrecisions=*:bf16",
        "--inputIOFormats=fp32:chw",
        "--device=1",
        "--sparsity=force",
        "--memPoolSize=workspace:64",
        "--inputIOFormats=fp16:chw16,int8:chw32",
        "--exportTimes=t",
    ],
)
def test_the_rest_is_refused_by_name_with_a_reason(argument):
    message = refusal("build-loadable", "--saveEngine=x", argument)
    assert f"trtexec's {argument.partition('=')[0]}" in message
    assert len(message) > 60


def test_a_range_of_shapes_is_refused():
    assert "one fixed shape" in refusal("build-loadable", "--minShapes=x:1x3", "--maxShapes=x:8x3", "-o", "x")


def test_one_line_builds_saves_and_times(tmp_path):
    model, saved = models.classifier(tmp_path / "m.onnx"), tmp_path / "m.bin"
    line = [f"--onnx={model}", f"--saveEngine={saved}", "--fp16", "--useDLACore=1", "--warmUp=0", "--duration=0"]
    assert toolkit_json("bench", *line)["conditions"]["cores"] == [1]
    toolkit("verify", saved)


def test_the_spellings_stay_out_of_help():
    assert "--warmUp" not in toolkit("bench", "--help").stdout


def test_the_line_that_prepare_writes_pins_the_layers_and_sets_the_formats(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    net, x = nets.start()
    head = net.conv(nets.named(net.conv(net.conv(x, 4), 4), "odd, $(name): *"), 4)
    model = nets.finish(net, nets.named(head, "y"))
    options = {"calibration_data": nets.data(4), "repair": False, "layer_precision": ["odd*:fp16", "y_layer:fp16"]}
    monkeypatch.chdir(prepare(model, tmp_path / "prepared", precision="int8", **options))
    assert "commands.txt" in caplog.text
    program, *line = shlex.split(Path("trtexec/commands.txt").read_text())
    assert program == "trtexec"
    assert {"--precisionConstraints=prefer", "--layerPrecisions=fp16_layer:fp16,y_layer:fp16"} <= set(line)
    toolkit("build-loadable", *line)
    manifest, (part,) = Loadable.open("00-dla.bin").manifest, json.loads(Path("plan.json").read_text())["parts"]
    assert manifest.int8.fp16_layers == ["fp16_layer", "y_layer"]
    built = [(edge.format, edge.scale) for edge in manifest.parts[0].inputs + manifest.parts[0].outputs]
    assert built == [(edge["format"], edge.get("scale")) for edge in part["inputs"] + part["outputs"]]
    prepare(model, tmp_path / "prepared")
    assert not Path("trtexec/commands.txt").exists()
