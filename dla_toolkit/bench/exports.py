"""Results in the JSON shapes of trtexec's exports, and as a timeline for Perfetto."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dla_toolkit._util import files, saving
from dla_toolkit._util.text import shape_text
from dla_toolkit.bench.benchmark import Benchmark
from dla_toolkit.bench.loop import Span
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.container import read_loadable
from dla_toolkit.loadable.manifest import HostPart

MOST_TIMELINE_SUBMISSIONS = 10_000  # Beyond that, Perfetto is slow to open the file.

SWEEP_CSV = saving.Kind.marked("sweep as CSV", b"model,precision,", b",status")
SWEEP_JSON = saving.Kind.json("sweep as JSON", "model", "precision", "shapes", "outcome")
_CONDITIONS = saving.Kind.json("conditions", "device", "sha256", "settings", "toolkit")
_KEYS = {
    "times": ["startEnqMs", "latencyMs"],
    "output": ["name", "dimensions", "values"],
    "profile": ["count"],
    "layer_info": ["Layers", "Bindings"],
    "timeline": ["traceEvents", "metadata"],
}


def times(result: Benchmark) -> list[dict[str, float]]:
    records = result.times.records()
    return [dict(zip(records, row, strict=True)) for row in np.column_stack(list(records.values())).tolist()]


def output(result: Benchmark) -> list[dict[str, Any]]:
    """The outputs in the form of trtexec's --exportOutput, with INT8 ones as their raw codes."""
    entries = []
    for spec, array in result.outputs:
        values = np.rint(array.astype(np.float64) / spec.scale).astype(int) if spec.scale else array
        entries.append({"name": spec.name, "dimensions": shape_text(array.shape), "values": values.ravel().tolist()})
    return entries


def profile(result: Benchmark) -> list[dict[str, Any]]:
    if not result.profile:
        raise InputError("This run was not profiled. Pass profile=True.", option="profile")
    layers = (
        {
            "name": t.name,
            "timeMs": t.total_ms,
            "averageMs": t.average_ms,
            "medianMs": t.median_ms,
            "percentage": t.percentage,
        }
        for t in result.profile.layers
    )
    return [{"count": result.profile.runs}, *layers]


def layer_info(result: Benchmark, *, detailed: bool = False) -> dict[str, Any]:
    """The layers in the form of trtexec's layer information.

    A loadable records only its layers' names, so the detailed form has one layer for each part, as trtexec's has.
    """
    loadable = result.loadable
    parts = loadable.manifest.parts if loadable.manifest else (None,)
    layers: list[Any] = []
    for part, content in zip(parts, loadable.contents, strict=True):
        if isinstance(part, HostPart):
            edges = {"Inputs": [{"Name": n} for n in part.inputs], "Outputs": [{"Name": n} for n in part.outputs]}
            layers.append({"Name": part.file, "LayerType": "Host", **edges} if detailed else part.file)
            continue
        file = read_loadable(content, loadable.name)
        names = list(file.layer_names or [loadable.name])
        if detailed:
            edges = {"Inputs": _tensors(file.inputs), "Outputs": _tensors(file.outputs)}
            layers.append({"Name": f"{{ForeignNode[{names[0]}...{names[-1]}]}}", "LayerType": "DLA", **edges})
        else:
            layers += names
    return {
        "Layers": layers,
        "Bindings": [*result.report.conditions.inputs, *(spec.name for spec, _ in result.outputs)],
    }


def _tensors(tensors: Any) -> list[dict[str, Any]]:
    return [
        {
            "Name": tensor.model_name,
            "Location": "Device",
            "Dimensions": list(tensor.shape),
            "Format/Datatype": f"{tensor.format} {tensor.dtype}",
        }
        for tensor in tensors or ()
    ]


def timeline(result: Benchmark) -> dict[str, Any]:
    """Chrome's trace format, with a process for each core and a track for each stage."""
    conditions = result.report.conditions
    device = "Virtual DLA (not DLA times)" if conditions.device == "virtual" else "DLA"
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": core + 1, "args": {"name": f"{device}, core {core}"}}
        for core in conditions.cores
    ]
    tracks = _Tracks()
    for name, core, track, start_ms, end_ms in sorted(_slices(result), key=lambda piece: piece[3]):
        thread = tracks.free_at(core, track, start_ms, end_ms, events.append)
        duration = (end_ms - start_ms) * 1000
        events.append({"ph": "X", "name": name, "pid": core + 1, "tid": thread, "ts": start_ms * 1000, "dur": duration})
    return {"traceEvents": events, "displayTimeUnit": "ms", "metadata": conditions}


def _slices(result: Benchmark) -> Iterator[tuple[str, int, str, float, float]]:
    cores = result.times.cores[:MOST_TIMELINE_SUBMISSIONS].astype(int).tolist()
    for span in result.times.spans:
        for index, (core, start, end) in enumerate(zip(cores, span.start.tolist(), span.end.tolist(), strict=False)):
            if end > start:
                yield f"{span.stage} #{index}, part {span.part}", core, span.stage, start, end
    # The layers of one profiled run, drawn from the start of the last task shown.
    runs: list[Span] = [span for span in result.times.spans if span.stage == "run"]
    for span, layers in zip(runs, result.profile.last_run if result.profile else (), strict=False):
        origin = float(span.start[len(cores) - 1])
        yield from (
            (layer.name, cores[-1], "layers", origin + layer.start_ms, origin + layer.end_ms) for layer in layers
        )


class _Tracks:
    """The timeline's tracks. Slices on one may not overlap, so a stage gets as many as it has work in flight."""

    def __init__(self) -> None:
        self._busy_until: dict[tuple[int, str], dict[int, float]] = {}
        self._count = 0

    def free_at(
        self, core: int, name: str, start: float, end: float, announce: Callable[[dict[str, Any]], None]
    ) -> int:
        tracks = self._busy_until.setdefault((core, name), {})
        track = next((track for track, until in tracks.items() if until <= start), None)
        if track is None:
            track = self._count = self._count + 1
            announce({"ph": "M", "name": "thread_name", "pid": core + 1, "tid": 100 + track, "args": {"name": name}})
        tracks[track] = end
        return 100 + track


def files_of(path: files.StrPath, export: str) -> list[tuple[Path, saving.Kind]]:
    """An export's two files. The one with the conditions is what tells our export from trtexec's."""
    file = files.as_path(path, "output")
    beside, shape = Path(f"{file}.conditions"), saving.Kind.json("export", *_KEYS[export])
    ours = saving.Kind(f"export of the {export}", lambda _: _CONDITIONS.recognises(beside) and shape.recognises(file))
    return [(beside, _CONDITIONS), (file, ours)]


def write(path: files.StrPath, export: str, document: Any, result: Benchmark) -> None:
    """Writes an export and, beside it, the device and conditions, for which trtexec's shapes have no room."""
    (beside, _), (file, kind) = both = files_of(path, export)
    contents = {beside.name: files.to_json(result.report.conditions), file.name: files.to_json(document)}
    saving.write_files(file.parent, contents, lambda: [f.name for f, its in both if its.recognises(f)], kind.name)
