"""Keeps the user's data within FP16's range: rescales, else names layers for the host, else refuses the build."""

import logging
import math
from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from dla_toolkit._util.options import option
from dla_toolkit._util.text import names_text, plural
from dla_toolkit.compiler.headroom.rescale import rescale_for_fp16
from dla_toolkit.compiler.headroom.scan import LARGEST, SAFE_PEAK, Peak, Scan, fp16_tensors, named
from dla_toolkit.compiler.ir.query import name_of, origins
from dla_toolkit.compiler.numerics.int8_model import neighbours
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.plan import Plan
from dla_toolkit.compiler.rules import limits
from dla_toolkit.compiler.rules.findings import findings_text
from dla_toolkit.data.samples import read_samples
from dla_toolkit.errors import DoesNotFitError
from dla_toolkit.loadable.manifest import Record
from dla_toolkit.types import Feeds

log = logging.getLogger(__name__)


class HeadroomRecord(Record, frozen=True, kw_only=True):
    """The FP16 tensor that came nearest to 65504 on the user's data, and what was done to make room."""

    samples: int
    tensor: str
    peak: float
    rescaled: list[str]
    """Tensors that are stored times a power of two."""
    on_host: list[str]
    """Layers that went to the host."""


class RangeGuard:
    """Follows one build through the plans that it takes to fit the data. `options` gain the layers for the host."""

    def __init__(self, options: ModelOptions) -> None:
        self.options = options
        self._is_read_once = isinstance(options.calibration_data, Iterator)
        self._scan, self._samples = Scan(), 0
        self._peaks: dict[ir.Value, Peak] = {}
        self._rescaled: list[str] = []
        self._on_host: list[str] = []

    @property
    def kept_samples(self) -> list[Feeds]:
        """The most extreme sample of an FP16 build, and then others from all through the data."""
        return [feeds for _, feeds in self._scan.kept]

    def measure_fp16(self, plan: Plan) -> Plan:
        """Stream the data through an FP16 build's plan, and return that, rescaled where it needs it and allows it."""
        if self._is_read_once and self._scan.kept:
            self._scan.add(plan, self._scan.kept)  # Tensors that the earlier plan had too keep their peaks.
        else:
            self._read(plan)
        plan, peaks, self._rescaled = rescale_for_fp16(plan, self._scan.peaks)
        self._peaks = {value: peaks[name_of(value)] for value in fp16_tensors(plan)}
        return plan

    def measure_int8(self, float_plan: Plan, plan: Plan, peaks: Mapping[str, float], samples: int) -> None:
        """Take the peaks that calibration saw. The data is read again only to name a sample that overflows."""
        values, self._samples = [value for value in fp16_tensors(float_plan, plan) if value.name in peaks], samples
        self._peaks = {value: Peak(peaks[name_of(value)]) for value in values}
        if self._overflows and not self._is_read_once:
            self._read(float_plan)
            self._peaks.update({value: self._scan.peaks[name_of(value)] for value in self._overflows})

    def move_to_host(self) -> bool:
        """Pin the layers at the tensors that overflow to FP32, if that is allowed. Then the build must start again."""
        options = self.options
        layers = [name for name in self._layers_at_fault if name not in self._on_host]
        if (
            not layers
            or not options.allow_host
            or options.accept_loss
            or (options.precision == "int8" and self._is_read_once)
        ):
            return False
        self._on_host += layers
        self.options = options.with_on_host(layers)
        return True

    def conclude(self) -> HeadroomRecord | None:
        """Raise for an overflow that the user has not accepted. Otherwise log the headroom, if anything is FP16."""
        if self._overflows and not self.options.accept_loss:
            raise self.refusal()
        if not self._peaks:
            return None
        value, (peak, _) = max(self._peaks.items(), key=lambda item: item[1].magnitude)
        line = f"FP16's headroom on {plural(self._samples, 'sample')} is a factor of "
        line += (
            f"{LARGEST / peak if peak else math.inf:.4g}: the largest tensor, {name_of(value)!r}, reaches {peak:.4g}."
        )
        line += f" Rescaled by a power of two: {names_text(self._rescaled, 3)}." * bool(self._rescaled)
        line += f" Moved to the host: {names_text(self._on_host, 3)}." * bool(self._on_host)
        log.log(logging.WARNING if self._overflows else logging.INFO, "%s", line)
        return HeadroomRecord(
            samples=self._samples,
            tensor=name_of(value),
            peak=float(f"{min(peak, float(np.finfo(np.float32).max)):.3g}"),  # JSON has no infinity.
            rescaled=self._rescaled,
            on_host=self._on_host,
        )

    def refusal(self) -> DoesNotFitError:
        findings = (
            limits.FP16_DATA.finding(
                neighbours(value)[0], f"{name_of(value)!r} reaches {peak:.3g} on {sample or 'your data'}"
            )
            for value, (peak, sample) in self._overflows.items()
        )
        if not self.options.allow_host:
            cure = f"With {option('allow_host', True)}, such layers run on the host."
        elif self._on_host:
            cure = "With such layers on the host, the model does not fit."
        else:
            pin = option("layer_precision", f"{self._layers_at_fault[0]}:fp32")
            cure = f"Send such layers to the host, as with {pin}."
        return DoesNotFitError(
            f"The model's numbers are too large for FP16, and cannot be rescaled.\n{findings_text(findings)}\n{cure} "
            f"To build it as it is, give {option('accept_loss', True)}."
        )

    @property
    def _overflows(self) -> dict[ir.Value, Peak]:
        return {value: peak for value, peak in self._peaks.items() if peak.magnitude > SAFE_PEAK}

    @property
    def _layers_at_fault(self) -> list[str]:
        nodes = (node for value in self._overflows for node in neighbours(value))
        return list(dict.fromkeys(name for node in nodes for name in origins(node)))

    def _read(self, plan: Plan) -> None:
        samples, self._scan = read_samples(self.options.calibration_data, plan.interface), Scan()
        self._scan.add(plan, named(samples))
        self._samples = len(samples.names)
