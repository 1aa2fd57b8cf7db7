"""Our declared ABI against NVIDIA's header, and NVIDIA's Python bindings as a client of the virtual library."""

import ctypes
import re
import subprocess
import sys
import zipfile

import pytest

from tests.conformance import cudla, impostor
from tests.conformance.mixer import PLAIN
from tests.conformance.target import Dla
from tests.conftest import ROOT

ABI = (ROOT / "native/cudla/abi.h").read_text()
RELEASES = ("13.2.86", "13.4.92", "13.5.76")

# Ours, then NVIDIA's.
STRUCTS = {
    "TensorDescriptor cudlaModuleTensorDescriptor": "name size n c h w data_format:dataFormat data_type:dataType "
    "data_category:dataCategory pixel_format:pixelFormat pixel_mapping:pixelMapping stride",
    "DeviceAttribute cudlaDevAttribute": "unified_addressing:unifiedAddressingSupported device_version:deviceVersion",
    "ModuleAttribute cudlaModuleAttribute": "count:numInputTensors count:numOutputTensors descriptors:inputTensorDesc "
    "descriptors:outputTensorDesc",
    "Fence CudlaFence": "fence type",
    "WaitEvents cudlaWaitEvents": "pre_fences:preFences count:numEvents",
    "SignalEvents cudlaSignalEvents": "semaphores:devPtrs end_fences:eofFences count:numEvents",
    "Task cudlaTask": "module:moduleHandle outputs:outputTensor output_count:numOutputTensors "
    "input_count:numInputTensors inputs:inputTensor wait_events:waitEvents signal_events:signalEvents",
    "ExternalMemory cudlaExternalMemoryHandleDesc": "buffer:extBufObject size",
    "ExternalSemaphore cudlaExternalSemaphoreHandleDesc": "sync:extSyncObject",
    "CsvAttribute cudlaTranslateCsvAttribute": "length:csvStreamLength text:csvStreamStats",
}
IRREGULAR_CONSTANTS = {
    "kSuccess": "cudlaSuccess",
    "kHybrid": "CUDLA_CUDA_DLA",
    "kSyncAttrWait": "CUDLA_NVSCISYNC_ATTR_WAIT",
    "kSyncAttrSignal": "CUDLA_NVSCISYNC_ATTR_SIGNAL",
    "kFence": "CUDLA_NVSCISYNC_FENCE",
    "kFenceStartOfTask": "CUDLA_NVSCISYNC_FENCE_SOF",
    "kCsvLength": "CUDLA_GET_CSV_LENGTH",
    "kCsvStats": "CUDLA_GET_CSV_STATS",
    "kFormatNcxhwx": "CUDLA_DATA_FORMAT_NCxHWx",
    "kMaxNameLength": "CUDLA_RUNTIME_TENSOR_DESC_NAME_MAX_LEN",
}
PREFIXES = {"DataFormat": "DATA_", "DataType": "DATA_", "DataCategory": "DATA_", "PixelMapping": "PIXEL_MAPPING_"}
ADDED_IN = {"kScratchMemorySharedStatic": "13.4"}

# Two types are alike if they are passed alike, and point to things that are alike.
ALIKE = """
template <class A, class B> struct Alike;
template <class A, class B> constexpr bool alike = Alike<std::remove_cv_t<A>, std::remove_cv_t<B>>::value;
template <class T, class = void> constexpr std::size_t size_or_zero = 0;
template <class T> constexpr std::size_t size_or_zero<T, std::void_t<decltype(sizeof(T))>> = sizeof(T);
template <class T> constexpr int kind = std::is_pointer_v<T> ? 1 : std::is_integral_v<T> || std::is_enum_v<T> ? 2 : 3;
template <class A, class B>
struct Alike : std::bool_constant<kind<A> == kind<B> && size_or_zero<A> == size_or_zero<B>> {};
template <class A, class B> struct Alike<A*, B*> : std::bool_constant<std::is_void_v<B> || alike<A, B>> {};
// Ours is a prefix of theirs.
template <> struct Alike<ours::ExportTable, cudlaExternalEtbl> : std::true_type {};
template <class R, class... A, class S, class... B>
struct Alike<R(A...), S(B...)> : std::bool_constant<alike<R, S> && (alike<A, B> && ...)> {};
"""


def nvidia_headers(release):
    """They may not be redistributed, so they are downloaded into build/."""
    folder = ROOT / "build/cudla" / release
    if not list(folder.glob("*.whl")):
        download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "--platform", "manylinux2014_aarch64"]
        subprocess.run([sys.executable, "-m", "pip", *download, f"nvidia-cudla=={release}", "-d", folder], check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder, [name for name in wheel.namelist() if "/include/" in name])
    return next(folder.rglob("cudla.h")).parent


def their_constant(enumeration, ours):
    if enumeration == "Status":
        return f"cudlaError{ours[1:]}"
    return "CUDLA_" + PREFIXES.get(enumeration, "") + re.sub(r"(?<=.)([A-Z])", r"_\1", ours[1:]).upper()


def claims(release, functions):
    cudla_part = ABI.partition("enum SciError")[0]
    constants = {
        ours: their_constant(enumeration, ours)
        for enumeration, body in re.findall(r"enum (\w+) : \S+ \{(.*?)\}", cudla_part, re.DOTALL)
        for ours in re.findall(r"k\w+", body)
    }
    for ours, theirs in (constants | IRREGULAR_CONSTANTS).items():
        if release >= ADDED_IN.get(ours, ""):
            yield f"std::uint64_t(ours::{ours}) == std::uint64_t({theirs})"
    for names, fields in STRUCTS.items():
        ours, theirs = f"ours::{names}".split()
        yield f"sizeof({ours}) == sizeof({theirs}) && alignof({ours}) == alignof({theirs})"
        for field in fields.split():
            mine, other = field.split(":")[0], field.split(":")[-1]
            yield f"offsetof({ours}, {mine}) == offsetof({theirs}, {other})"
            yield f"alike<decltype({ours}::{mine}), decltype({theirs}::{other})>"
    yield from (f"alike<decltype(ours::{name}), decltype(nvidia_{name})>" for name in functions)
    yield "offsetof(cudlaExternalEtbl, etiTranslateStats) == 0"
    yield "alike<decltype(ours::ExportTable::translate_stats), decltype(cudlaExternalEtbl::etiTranslateStats)>"
    for name in ("Task", "Fence", "WaitEvents", "SignalEvents"):
        yield f"sizeof(ours::{name}) == {ctypes.sizeof(getattr(cudla, name))}"


def compiler_errors(release, abi):
    functions = re.findall(r"^Status (cudla\w+)\(", abi, re.MULTILINE)
    assert len(functions) == 17
    source = [
        "#include <type_traits>",
        *(f"#define {name} nvidia_{name}" for name in functions),
        "#include <cudlaExternalEtbl.hpp>",
        *(f"#undef {name}" for name in functions),
        abi.replace("#pragma once", ""),
        "namespace ours = dla::abi;",
        ALIKE,
        *(f'static_assert({claim}, "{claim}");' for claim in claims(release, functions)),
    ]
    command = [
        "c++",
        "-std=c++17",
        "-fsyntax-only",
        "-pedantic-errors",
        "-isystem",
        nvidia_headers(release),
        "-xc++",
        "-",
    ]
    return subprocess.run(command, input="\n".join(source), capture_output=True, text=True).stderr


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_our_declarations_match_nvidias_header(release):
    assert compiler_errors(release, ABI) == ""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("kUmd = 7", "kUmd = 70"),
        ("output_count;\n  std::uint32_t input_count", "input_count;\n  std::uint32_t output_count"),
        ("cudlaCreateDevice(std::uint64_t core", "cudlaCreateDevice(std::uint32_t core"),
        ("cudlaGetVersion(std::uint64_t*", "cudlaGetVersion(std::uint32_t*"),
    ],
)
def test_a_wrong_declaration_would_be_found(right, wrong):
    assert "static assertion failed" in compiler_errors(RELEASES[-1], ABI.replace(right, wrong))


@pytest.mark.slow
def test_nvidias_bindings_run_a_task_on_the_virtual_library(cuda_driver, monkeypatch, tmp_path):
    pytest.importorskip("cuda.bindings.cudla")
    (tmp_path / "mixer.dla").write_bytes(bytes(Dla(on_board=False).build(PLAIN)))
    impostor.install(monkeypatch, tmp_path / "libraries")
    command = [sys.executable, "-m", "tests.conformance.bindings_client", tmp_path / "mixer.dla"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert result.stdout == "exact\n", result.stderr
