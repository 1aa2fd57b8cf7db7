"""The predict command."""

import logging
from typing import TYPE_CHECKING, Any

import click

from dla_toolkit._util.text import device_text, plural
from dla_toolkit.cli.command import Command, print_next
from dla_toolkit.cli.options import device_options, iou_option, names_option, task_option
from dla_toolkit.cli.output import is_verbose, output_options, print_result
from dla_toolkit.errors import InputError

if TYPE_CHECKING:
    from dla_toolkit.predict.sources import PredictionSummary

log = logging.getLogger(__name__)

_CLASSES_SHOWN = 8
_ERRORS_SHOWN = 5


@click.command(cls=Command)
@click.argument("loadable")
@click.argument("source")
@click.option(
    "-o", "--output", default="predictions", metavar="DIR", help="Where the results go. [default: predictions]"
)
@click.option("--confidence", type=float, default=0.25, help="A detection must score above this. [default: 0.25]")
@iou_option
@click.option("--max-detections", type=int, default=300, metavar="N", help="For each picture. [default: 300]")
@task_option
@names_option
@click.option("--core", "cores", type=int, metavar="N", help="Use only this DLA core. [default: all]")
@device_options
@output_options
def command(loadable: str, source: str, output: str, as_json: bool, **options: Any) -> None:
    from dla_toolkit import Predictor
    from dla_toolkit.predict.sources import predict_files

    with Predictor(loadable, **options) as predictor:
        summary = predict_files(predictor, source, output)
    task = predictor.task
    assert task is not None
    drawn = str(summary.drawings[0]) if len(summary.drawings) == 1 else plural(len(summary.drawings), "drawing")
    where = device_text(predictor.device, " and ".join(map(str, predictor.cores)), predictor.mode)
    written = f"{summary.records} and {drawn}" if summary.drawings else summary.records
    document = {
        "task": task.kind,
        "frames": summary.frames,
        "found": dict(summary.found.most_common()),
        "records": str(summary.records),
        "drawings": list(map(str, summary.drawings)),
        "unreadable": list(map(str, summary.unreadable)),
        "device": predictor.device,
        "cores": predictor.cores,
        "mode": predictor.mode,
    }
    print_result(as_json, document, f"{_answer(summary, task.is_detector)}.\nRan on {where}. Wrote {written}.")
    if task.is_detector and not summary.found:
        log.info("If there was something to find, check the preprocessing: %s.", predictor.preprocess)
    if summary.unreadable:
        for error in summary.unreadable if is_verbose() else summary.unreadable[:_ERRORS_SHOWN]:
            log.warning("%s", error)
        log.warning("%s could not be read whole. The rest has its results.", plural(len(summary.unreadable), "file"))
        raise SystemExit(InputError.exit_status)
    print_next("bench", loadable)


def _answer(summary: "PredictionSummary", is_detector: bool) -> str:
    frames = plural(summary.frames, "frame" if summary.is_video else "picture")
    counts = ", ".join(f"{name} ({count})" for name, count in summary.found.most_common(_CLASSES_SHOWN))
    counts += " and others" * (len(summary.found) > _CLASSES_SHOWN)
    if is_detector:
        return f"Found {plural(summary.found.total(), 'object')} in {frames}{counts and f': {counts}'}"
    return f"Predicted on {frames}{counts and f'. The main classes: {counts}'}"
