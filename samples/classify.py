"""Classifies pictures with a stock ImageNet model, and sets ONNX Runtime's answer beside each.

python samples/classify.py resnet18.onnx cat.jpg coffee.png
"""

import argparse
import sys
from pathlib import Path

import dla_toolkit
from dla_toolkit.data.images import load_image
from dla_toolkit.measure import plain_sqnr_db
from dla_toolkit.onnx_session import open_session


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="an ONNX classifier, as exported")
    parser.add_argument("pictures", nargs="+", type=Path)
    parser.add_argument("--labels", type=Path, help="a text file with one class name a line")
    arguments = parser.parse_args()
    labels = dict(enumerate(arguments.labels.read_text("utf-8-sig").splitlines())) if arguments.labels else {}

    loadable = dla_toolkit.build_loadable(arguments.model, preprocess="imagenet", task="classify")
    reference, agree = open_session(arguments.model), True
    with dla_toolkit.Predictor(loadable) as predict:
        print(predict)
        image = predict.interface.inputs[0]
        for picture, found in zip(arguments.pictures, predict.map(arguments.pictures), strict=True):
            (expected,) = reference.run(None, {image.name: load_image(picture, image, predict.preprocess)[None]})
            ours, theirs = (labels.get(best, best) for best in (found.class_id, int(expected.argmax())))
            agree &= ours == theirs
            sqnr = plain_sqnr_db(expected.ravel(), found.scores)
            print(f"{picture.name}: class {ours} (ONNX Runtime: {theirs}), plain SQNR {sqnr:.1f} dB")
    return 0 if agree else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except dla_toolkit.DlaError as error:
        sys.exit(f"error: {error}")
