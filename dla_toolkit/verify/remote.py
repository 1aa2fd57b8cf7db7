"""`verify` on another machine. The user's metric stays here, and the `submit` that it is given runs there."""

import logging
from collections.abc import Callable
from typing import Any

from dla_toolkit._util.options import option
from dla_toolkit._util.text import device_text
from dla_toolkit.data.examples import Examples
from dla_toolkit.errors import MismatchError
from dla_toolkit.loadable.bundle import Loadable, LoadableSource
from dla_toolkit.loadable.preprocess import Preprocess
from dla_toolkit.remote import arguments
from dla_toolkit.remote.client import Remote, RemoteSource, connect
from dla_toolkit.verify.verification import Verification, verify_loadable

log = logging.getLogger(__name__)


def verify_on(remote: RemoteSource, loadable: LoadableSource, **keywords: Any) -> Verification:
    """`verify_loadable` on another machine, with the same `keywords`."""
    bare = arguments.loadable_to_send(loadable)
    forms: dict[str, Callable[[Any], Any]] = {
        "model": _model_to_send,
        "data": lambda data: arguments.data_to_send(data, bare),
        "prepared": arguments.prepared_to_send,
        "scales": arguments.scales_to_send,
        "preprocess": Preprocess.of,
        "metric": _metric_to_send,
    }
    sent = {
        name: forms[name](value) if name in forms and value is not None else value for name, value in keywords.items()
    }
    with connect(remote) as connection:
        return connection.call("Verifying", _verify, bare, sent)


def verify_build_on(remote: Remote, loadable: Loadable) -> None:
    """Raises MismatchError unless that machine computes what was built. A loss that the build accepted is no fault."""
    manifest, stored, where = loadable.manifest, loadable.examples(), remote.destination
    assert manifest
    if manifest.build.model is not None and not stored:
        log.warning("This build has no examples, so it is not verified. Run verify with %s.", option("model"))
        return
    if stored and any(each.pattern is None for each in Examples.from_bytes(stored, manifest.interface).items):
        log.info("The samples that %s keeps go to %s, for verifying.", option("store_examples", True), where)
    result = verify_on(remote, loadable, device="virtual" if manifest.build.target == "virtual" else "dla")
    device = device_text(result.device, result.core, result.mode)
    if failed := [tensor for check in result.checks for tensor in check.tensors if tensor.verdict == "fail"]:
        faults = "".join(f"\n  {tensor.name}: {tensor.explanation}." for tensor in failed)
        raise MismatchError(f"The loadable fails verification on {where}, on {device}, so it was not written:{faults}")
    log.info("Verified on %s, on %s.", where, device)


def _model_to_send(model: Any) -> bytes:
    """The model's bytes, with its external weights inside."""
    from dla_toolkit.compiler.frontend.reading import read_model
    from dla_toolkit.compiler.ir.serialization import serialize

    return serialize(read_model(model))


def _metric_to_send(metric: Callable[[Callable[..., Any]], float]) -> Callable[[Callable[..., Any]], float]:
    def score(submit_there: Callable[..., Any]) -> float:
        def submit(*arrays: Any) -> Any:
            outputs = submit_there(*arrays)
            return tuple(outputs) if isinstance(outputs, list) else outputs

        return float(metric(submit))

    return score


def _verify(loadable: Loadable, keywords: dict[str, Any]) -> Verification:
    return verify_loadable(loadable, **keywords | {"data": arguments.received_data(keywords.get("data"))})
