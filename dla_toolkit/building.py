"""`build_loadable`: the compiler with a backend here or on a board, where the result is verified before it is saved."""

from typing import TYPE_CHECKING, Any

from typing_extensions import Unpack

from dla_toolkit import system
from dla_toolkit._util import files
from dla_toolkit.compiler.api import announce_time, compile_model
from dla_toolkit.compiler.backends import choose_backend
from dla_toolkit.compiler.estimating import stored_layers
from dla_toolkit.compiler.frontend import ModelSource
from dla_toolkit.compiler.frontend.pytorch import TorchModel, from_pytorch
from dla_toolkit.compiler.options import ModelKeywords, TargetName
from dla_toolkit.loadable import storage
from dla_toolkit.loadable.bundle import Loadable

if TYPE_CHECKING:
    from dla_toolkit.remote.client import RemoteSource


def build_loadable(
    model: ModelSource | TorchModel | None = None,
    *,
    example_inputs: Any = None,
    output: files.StrPath | None = None,
    target: TargetName = "auto",
    timing_cache: files.StrPath | None = None,
    remote: "RemoteSource | None" = None,
    **options: Unpack[ModelKeywords],
) -> Loadable:
    """Build a DLA_STANDALONE loadable, and save it if `output` is given.

    `model` is an ONNX file or model, a PyTorch model with its `example_inputs`, a folder from `prepare`, or None for
    the built-in sample. With `remote`, it is fitted and calibrated here for that machine's JetPack, and compiled and
    verified there.
    """
    if files.is_path(model):
        model = files.as_path(model, "model")
    if output is not None:
        calibration = options.get("calibration_data"), options.get("calibration_cache")
        storage.check_destination(output, [model, timing_cache, *calibration])
    source, options = from_pytorch(model, example_inputs, options)
    if remote is None:
        backend = choose_backend(target, timing_cache)
        loadable = compile_model(source, output, backend, system.read_board().jetpack, options)
    else:
        from dla_toolkit.compiler.backends.remote import RemoteBackend
        from dla_toolkit.remote.client import connect
        from dla_toolkit.verify.remote import verify_build_on

        with connect(remote) as board:
            backend = RemoteBackend(board, target, timing_cache)
            loadable = compile_model(source, output, backend, board.machine.board.jetpack, options)
            verify_build_on(board, loadable)
    if output is not None:
        loadable.save(output)
    announce_time(stored_layers(loadable))
    return loadable
