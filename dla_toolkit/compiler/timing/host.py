"""Times a host part on this machine."""

import logging
import statistics
import time

import numpy as np

from dla_toolkit.onnx_session import open_session

log = logging.getLogger(__name__)

_MOST_RUNS = 20
_ENOUGH_S = 0.3
_DTYPES = {"float": "float32", "double": "float64"}


def host_ms(model: bytes) -> float | None:
    """The median time on inputs of zeros. None if they have no fixed shape, or the part cannot run on them."""
    times: list[float] = []
    try:
        session = open_session(model)
        types = {each.name: each.type.removeprefix("tensor(").removesuffix(")") for each in session.get_inputs()}
        feeds = {e.name: np.zeros(e.shape, _DTYPES.get(types[e.name], types[e.name])) for e in session.get_inputs()}
        while len(times) < 2 or (len(times) < _MOST_RUNS and sum(times) < _ENOUGH_S):
            started = time.perf_counter()
            session.run(None, feeds)
            times.append(time.perf_counter() - started)
    except Exception as error:  # ONNX Runtime's errors share no narrower class.
        log.debug("A host part cannot be timed: %s", error)
        return None
    return 1e3 * statistics.median(times[1:])
