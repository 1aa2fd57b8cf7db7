"""Draws what a stock YOLO export finds in a picture.

python samples/detect.py yolov8n.onnx street.jpg -o boxes.jpg

The convolutions run on the DLA. The host decodes only the cells that score high enough.
"""

import argparse
import sys
from pathlib import Path

import dla_toolkit
from dla_toolkit._util.saving import check_not_inputs
from dla_toolkit._util.text import printable
from dla_toolkit.data.images import open_picture
from dla_toolkit.loadable.task import SelectionRule
from dla_toolkit.predict.drawings import save_drawing as save
from dla_toolkit.tasks.decoding import select
from dla_toolkit.tasks.drawing import draw


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a YOLO detector in ONNX, as exported")
    parser.add_argument("picture", type=Path)
    parser.add_argument("-o", "--output", type=Path, default=Path("detections.png"))
    parser.add_argument("--confidence", type=float, default=0.25, help="the least score to show")
    parser.add_argument("--overlap", type=float, default=0.45, help="the most intersection over union within a class")
    parser.add_argument("--shape", help="for an export with dynamic axes, such as images:1x3x640x640")
    arguments = parser.parse_args()
    check_not_inputs([arguments.output], [arguments.model, arguments.picture])
    picture = open_picture(arguments.picture)

    loadable = dla_toolkit.build_loadable(arguments.model, allow_host=True, preprocess="yolo", shape=arguments.shape)
    known = loadable.manifest.interface.task
    task = None if known and known.is_detector else "detect"
    with dla_toolkit.Predictor(loadable, confidence=arguments.confidence, iou=arguments.overlap, task=task) as predict:
        print(predict)
        found = predict(picture)
    if predict.task.selects:  # Its own choice is final for Predictor, whatever the overlap.
        found = select(found, SelectionRule(iou=arguments.overlap))

    for name, confidence, box in zip(found.class_name, found.confidence, found.xyxy, strict=True):
        print(f"{printable(name)} {confidence:.2f} at", *(f"{side:.0f}" for side in box))
    save(draw(picture, found), arguments.output)
    print(f"{len(found)} box(es) drawn in {arguments.output}")
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except dla_toolkit.DlaError as error:
        sys.exit(f"error: {error}")
