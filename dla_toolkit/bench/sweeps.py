"""Times one ONNX model at several batch sizes, input shapes and precisions."""

import csv
import io
import itertools
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
from typing_extensions import Unpack

from dla_toolkit._util import files
from dla_toolkit._util.options import option
from dla_toolkit._util.text import printable, shape_text
from dla_toolkit._util.values import checked, from_keywords
from dla_toolkit.bench.builds import PATH_OPTIONS
from dla_toolkit.bench.job import BenchJob, JobOutcome, run_job
from dla_toolkit.bench.settings import Settings, SettingsKeywords
from dla_toolkit.compiler.options import INT8_OPTIONS, ModelKeywords, ModelOptions, TargetName
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.bundle import is_loadable
from dla_toolkit.loadable.layout import Precision
from dla_toolkit.remote.client import RemoteSource, connect

InputShapes = Mapping[str, Sequence[int]]


class BuildKeywords(ModelKeywords, total=False):
    """The options of `build_loadable` that a sweep passes on."""

    target: TargetName
    timing_cache: files.StrPath | None


@dataclass(frozen=True)
class Point:
    """One combination of a sweep, and how it went."""

    model: str
    precision: str
    batch: int | None
    shapes: dict[str, list[int]]
    outcome: JobOutcome

    def fields(self) -> dict[str, Any]:
        """The point as one flat row."""
        shapes = ",".join(f"{name}:{shape_text(shape)}" for name, shape in self.shapes.items())
        row: dict[str, Any] = {"model": self.model, "precision": self.precision, "batch": self.batch, "shapes": shapes}
        row["status"] = self.outcome.status
        if report := self.outcome.report:
            conditions, summary = report.conditions, report.summary
            row |= {"batch": conditions.batch, "device": conditions.device, "mode": conditions.mode}
            row |= {"cores": len(conditions.cores), "power_mode": conditions.power_mode}
            figures = {
                "throughput_qps": report.throughput.submissions_per_s,
                "images_per_s": report.throughput.images_per_s,
                **{f"latency_{name}_ms": getattr(summary.latency_ms, name) for name in ("min", "mean", "median")},
                **{f"latency_p{p}_ms": value for p, value in summary.latency_ms.percentiles.items()},
                **{f"{name}_ms": getattr(summary, f"{name}_ms").median for name in ("packing", "running", "unpacking")},
                "peak_host_mib": report.memory.peak_host / 2**20,
                "device_mib": report.memory.device / 2**20,
            }
            row |= {name: float(f"{value:.6g}") for name, value in figures.items()}
        if self.outcome.latencies_ms:
            row["latencies_ms"] = ",".join(f"{value:.6g}" for value in self.outcome.latencies_ms)
        row["message"] = self.outcome.message.partition("\n")[0]
        return {name: value for name, value in row.items() if value not in (None, "")}

    def line(self) -> str:
        pairs = (f"{name} {shlex.quote(printable(str(value)))}" for name, value in self.fields().items())
        return " ".join(["[BENCHMARK]", *pairs])


def sweep(
    model: files.StrPath,
    *,
    batch_sizes: Sequence[int] = (),
    shapes: Sequence[InputShapes] = (),
    precisions: Sequence[Precision] = (),
    build: BuildKeywords | None = None,
    keep_latencies: bool = False,
    remote: RemoteSource | None = None,
    **settings: Unpack[SettingsKeywords],
) -> Iterator[Point]:
    """Yields each combination as it finishes. One that fails is a point too, with its status and message.

    `build` holds the options of `build_loadable`, with calibration data as a path. `settings` are those of
    `bench_loadable`. With `remote`, each point is prepared here, and built and timed there.
    """
    if is_loadable(model) or Path(model).is_dir():
        raise InputError(f"A sweep builds the model at each point, so it needs an ONNX file; {model} is not one.")
    batch_sizes = checked("batch_sizes", batch_sizes, list[Annotated[int, msgspec.Meta(ge=1)]])
    shapes = checked("shapes", shapes, list[dict[str, list[int]]])
    precisions = checked("precisions", precisions, list[str])
    timing, declared = from_keywords(Settings, settings), _declared_shapes(Path(model))
    given = {
        name: value
        for name, value in checked("build", {} if build is None else build, dict[str, Any]).items()
        if value is not None
    }
    if not isinstance(given.get("calibration_data", ""), str):
        raise InputError("A sweep builds in other processes, so its calibration data must be a path.", option="build")
    fixed = _model_options(given, given.get("precision", "int8")).shape
    batches: Sequence[int | None] = batch_sizes or (None,)
    jobs = []
    for precision, shape, batch in itertools.product(
        precisions or [given.get("precision", "fp16")], shapes or [{}], batches
    ):
        sizes = _with_batch({**fixed, **shape}, declared, batch)
        options = _for_fp16(given) if precision == "fp16" and "int8" in precisions else given
        options = {**options, "precision": precision, "shape": sizes}
        _model_options(options, precision)
        job = BenchJob(model=str(model), build=options, settings=timing, keep_latencies=keep_latencies)
        jobs.append((precision, batch, sizes, job))
    outcomes = _outcomes([job for *_, job in jobs], remote)
    return (Point(Path(model).name, *point[:3], outcome) for point, outcome in zip(jobs, outcomes, strict=True))


def _for_fp16(build: Mapping[str, Any]) -> dict[str, Any]:
    """The options of an INT8 build, for its FP16 counterpart. Layers pinned to FP32 still run on the host."""
    options = {name: value for name, value in build.items() if name not in (*PATH_OPTIONS, *INT8_OPTIONS)}
    pins = _model_options(build, "int8").layer_precision
    kept = {pattern: "fp32" if pin == "fp32" else "fp16" for pattern, pin in pins.items()}
    return options | {"layer_precision": kept if "fp32" in kept.values() else {}}


def _outcomes(jobs: Sequence[BenchJob], remote: RemoteSource | None) -> Iterator[JobOutcome]:
    with connect(remote) as connection:
        yield from (run_job(job, connection) for job in jobs)


def points_csv(points: Sequence[Point]) -> bytes:
    rows = [{name: _spreadsheet_text(value) for name, value in point.fields().items()} for point in points]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def _spreadsheet_text(value: Any) -> Any:
    """A value as a cell. A leading apostrophe keeps a name from being taken for a formula."""
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)


def _model_options(build: Mapping[str, Any], precision: str) -> ModelOptions:
    options = {name: value for name, value in build.items() if name not in ("target", "timing_cache")}
    return ModelOptions.from_keywords({**options, "precision": precision})


def _declared_shapes(model: Path) -> dict[str, list[Any]]:
    from dla_toolkit.compiler.frontend.reading import read_model

    inputs = read_model(model).graph.inputs
    return {str(value.name): list(value.shape or ()) for value in inputs}


def _with_batch(given: InputShapes, declared: Mapping[str, list[Any]], batch: int | None) -> dict[str, list[int]]:
    if unknown := given.keys() - declared.keys():
        raise InputError(f"The model has no input {unknown.pop()!r}; it has {', '.join(declared)}.")
    if batch is None:
        return {name: list(shape) for name, shape in given.items()}
    shapes = {name: [batch, *given.get(name, shape)[1:]] for name, shape in declared.items() if shape}
    for name, shape in shapes.items():
        if not all(isinstance(size, int) and size > 0 for size in shape):
            cure = f"Give {option('shape')} or {option('shapes')}."
            raise InputError(f"Input {name!r} has symbolic dimensions besides its batch. {cure}", option="shapes")
    return shapes
