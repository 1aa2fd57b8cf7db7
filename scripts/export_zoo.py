"""Exports public CNN architectures to ONNX the way their users do. `make zoo` installs what it needs and runs it.

    export_zoo.py OUT_DIR [NAME...]        # all of MODELS, or those whose name starts with a NAME
    export_zoo.py OUT_DIR MODEL...         # any others

A model is SOURCE:NAME:SIZE:EXPORTER. Sources: tv (torchvision), timm, hub (timm with trained weights), yolo
(ultralytics). Exporters: legacy (TorchScript, opset 13), dynamo, export (`YOLO.export` with its defaults, which writes
metadata), nmsfree (the same with YOLO26's end-to-end head). Untrained models get their batch-norm statistics from
photographs, so that outputs depend on inputs and a comparison of outputs means something.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from skimage import data, transform

MODELS = (
    "hub:resnet18.a1_in1k:224:dynamo",
    "hub:resnet50.a1_in1k:224:legacy",
    "tv:mobilenet_v2:224:legacy",
    "tv:mobilenet_v3_large:224:dynamo",
    "tv:efficientnet_b0:224:legacy",
    "tv:regnet_y_400mf:224:dynamo",
    "tv:resnext50_32x4d:224:legacy",
    "tv:densenet121:224:legacy",
    "tv:squeezenet1_1:224:dynamo",
    "tv:shufflenet_v2_x1_0:224:legacy",
    "tv:alexnet:224:legacy",
    "timm:fasternet_t0:224:legacy",
    "tv:fcn_resnet50:512:legacy",
    "tv:lraspp_mobilenet_v3_large:512:dynamo",
    "yolo:yolov5n:640:legacy",
    "yolo:yolov8n:640:legacy",
    "yolo:yolo11n:640:legacy",
    "yolo:yolo26n:640:export",
    "yolo:yolo26n:640:nmsfree",
    "yolo:yolov8n-seg:640:export",
    "yolo:yolov8n-pose:640:export",
)
PHOTOS = ("astronaut", "coffee", "chelsea", "rocket")


def photos(size: int) -> torch.Tensor:
    images = [transform.resize(getattr(data, name)(), (size, size)) for name in PHOTOS]
    batch = (np.stack(images).transpose(0, 3, 1, 2) - 0.45) / 0.225
    return torch.from_numpy(np.ascontiguousarray(batch, dtype=np.float32))


class FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.model(x)
        return y["out"] if isinstance(y, dict) else y


def create(source: str, name: str) -> torch.nn.Module:
    if source == "tv":
        import torchvision

        segmentation = name in torchvision.models.list_models(torchvision.models.segmentation)
        options = {"weights_backbone": None} if segmentation else {}
        return FirstOutput(torchvision.models.get_model(name, **options))
    if source in ("timm", "hub"):
        import timm

        return timm.create_model(name, pretrained=source == "hub")
    from ultralytics import YOLO

    return YOLO(f"{name}.yaml").model


def fit_batch_norm(model: torch.nn.Module, batch: torch.Tensor) -> None:
    model.eval()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.train()
            module.momentum = 1.0
            torch.nn.init.constant_(module.weight, 0.5)
            torch.nn.init.uniform_(module.bias, 0.0, 0.5)
    with torch.no_grad():
        model(batch)
    model.eval()


def export_by_ultralytics(name: str, model: torch.nn.Module, size: int, path: Path, *, nms_free: bool) -> None:
    from ultralytics import YOLO

    yolo = YOLO(f"{name}.yaml")
    yolo.model.load_state_dict(model.state_dict())
    with tempfile.TemporaryDirectory() as folder:
        yolo.model.pt_path = f"{folder}/{name}.pt"  # The export is written beside it.
        exported = yolo.export(format="onnx", imgsz=size, device="cpu", **({"nms": False} if nms_free else {}))
        shutil.move(exported, path)


def export(spec: str, out: Path) -> Path:
    source, name, size, exporter = spec.split(":")
    path = out / f"{name}.{exporter}.onnx"
    if path.exists():
        return path
    torch.manual_seed(0)
    model, batch = create(source, name).eval(), photos(int(size))
    if source != "hub":
        fit_batch_norm(model, batch)
    if exporter in ("export", "nmsfree"):
        export_by_ultralytics(name, model, int(size), path, nms_free=exporter == "nmsfree")
        return path
    if source == "yolo":
        model.model[-1].export, model.model[-1].format = True, "onnx"
    options = {"dynamo": True, "verbose": False} if exporter == "dynamo" else {"dynamo": False, "opset_version": 13}
    torch.onnx.export(model, (batch[:1],), str(path), input_names=["images"], **options)
    return path


if __name__ == "__main__":
    out = Path(sys.argv[1])
    out.mkdir(parents=True, exist_ok=True)
    asked = tuple(sys.argv[2:] or [""])
    listed = [spec for spec in MODELS if spec.split(":")[1].startswith(asked)]
    for spec in listed + [name for name in asked if ":" in name]:
        print(export(spec, out), flush=True)
