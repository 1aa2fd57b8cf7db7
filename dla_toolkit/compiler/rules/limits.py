"""Every DLA limit, stated once. docs/rules.md is generated from this file, in this order."""

from dataclasses import replace

from dla_toolkit.compiler.rules.rule import Limit, Rule

_GUIDE = "TensorRT guide"
_LIST = "NVIDIA's operator list"
_LOGS = "build logs"
_PARSER = "ONNX parser"
_NO_CONSTANTS = f"{_PARSER}; {_LOGS}"
_UNSEEN = "undocumented"
_UNVERIFIED = "unverified"

_RETRAIN = "Change the layer in the model."
_TRY = "Build it on the board to find out."
_CUT = "Cut the model before it with {outputs}, or replace it in the model."
_SMALLER = "Use a smaller input ({shape}), or fewer channels."

_ALL = "all"
_POOLS = "MaxPool, AveragePool"
_ARITHMETIC = "Add, Sum, Sub, Mul, Max, Min"
_SHUFFLES = "Reshape, Transpose"
_SLICES = "Slice, Split"
_LATE_OPERATORS = "Div, Pow, Greater, Less, Sin, Cos, GlobalMaxPool"
_LATE_RELEASE = (8, 6, 12)

# fmt: off
OPERATOR = Rule("operator", "any not named here", "TensorRT has no DLA layer for it", _CUT, f"{_LIST}; {_LOGS}")
CUSTOM_OPERATOR = Rule(
    "custom-operator", "plugins", "neither DLA nor the host can run a custom operator",
    "Export the model with standard operators, or cut it before this one with {outputs}.", _GUIDE)
CONTROL_FLOW = Rule(
    "control-flow", "If, Loop, Scan", "DLA has no control flow",
    "Export by tracing, with fixed shapes, or cut the model before it with {outputs}.", _LIST)
QDQ = Rule(
    "qdq", "QuantizeLinear, DequantizeLinear", "TensorRT before 11 takes no Q/DQ nodes for DLA",
    "Move their scales into a calibration cache.", f"{_GUIDE}; {_LOGS}", before=(11,))
PASS_THROUGH = Rule(
    "pass-through", "Identity", "a loadable returns only what its layers compute",
    "Leave this output out with {outputs}.", _LIST)
DATA_TYPE = Rule("data-type", _ALL, "DLA computes on real numbers, in FP16 or INT8", _CUT, _GUIDE)
STATIC_SHAPE = Rule("static-shape", _ALL, "shapes must be known when building", _CUT, _GUIDE)
RANK = Rule("rank", _ALL, "tensors must have four dimensions (N, C, H, W)", _CUT, _LOGS)
DIMENSION = Limit("dimension", _ALL, "C, H and W must each be {range}", _SMALLER, _GUIDE, high=8192)
BATCH = Limit("batch", _ALL, "the batch must be {range}", "Use a smaller batch ({shape}).", _GUIDE, high=4096)
XAVIER_BATCH = replace(BATCH, code="batch-xavier", evidence=_LOGS, verdict="uncertain", chips=("xavier",), high=32)
CONSTANT_PARAMETERS = Rule(
    "constant-parameters", _ALL, "weights, slopes, bounds, scales and indices must be constants", _RETRAIN, _GUIDE)
FP16_RANGE = Limit(
    "fp16-range", "Conv, ConvTranspose, PRelu, arithmetic", "FP16 holds magnitudes up to {high}",
    "Rescale the constant in the model.", "IEEE 754", precisions=("fp16",), low=0, high=65504)
FP16_SMALLEST_NORMAL = 2.0**-14
FP16_LARGEST_EXACT = 2048
_OWN_CODE = "Cut the model before it with {outputs}, and compute the rest yourself."
FP16_SQUARES = Rule(
    "fp16-squares", "norms and variances", "squares, sums and reciprocals leave the range of FP16 and INT8",
    _OWN_CODE, "IEEE 754")
FP16_GUARD = Rule(
    "fp16-guard", "Add, Max, Clip, Sigmoid, Softmax",
    "a small number before a division, root or logarithm must not round to 0", _OWN_CODE, "IEEE 754")
FP16_INTEGERS = Rule(
    "fp16-integers", "integer inputs", "FP16 holds whole numbers exactly up to 2048, and none past 65504",
    "Export the model with a float input, and scale the numbers before you submit them.", "IEEE 754")
FP16_DATA = Rule(
    "fp16-data", _ALL, "on your data, a tensor must stay under half of FP16's limit of 65504",
    "Check the data's scale, or rescale the layer in the model.", "IEEE 754; the half is our margin")
FP32_LAYER = Rule("fp32-layer", _ALL, "DLA has no FP32", "Leave it out of {layer_precision}.", _GUIDE)

CONV_KERNEL = Limit("conv-kernel", "Conv", "each side of the kernel must be {range}", _RETRAIN, _GUIDE, high=32)
CONV_STRIDE = Limit("conv-stride", "Conv", "each stride must be {range}", _RETRAIN, _GUIDE, high=8)
CONV_DILATION = Limit("conv-dilation", "Conv", "each dilation must be {range}", _RETRAIN, _GUIDE, high=32)
CONV_PAD = Limit("conv-pad", "Conv", "each pad must be {range}", _RETRAIN, _GUIDE, low=0, high=31)
CONV_PAD_KERNEL = Rule("conv-pad-kernel", "Conv", "each pad must be smaller than the kernel", _RETRAIN, _GUIDE)
CBUF_BANKS = Limit(
    "conv-buffer", "Conv", "weights and input rows must fit the convolution buffer's {high} banks",
    "Use a narrower input, fewer input channels or INT8.", f"{_GUIDE} (8.4), which calls it a heuristic", high=16)
CBUF_FULL = replace(
    CBUF_BANKS, code="conv-buffer-full", demand="a convolution that needs all {high} banks may be refused",
    evidence="one was refused on Orin with TensorRT 8.5.2", verdict="uncertain")
CBUF_GROUPS = replace(
    CBUF_FULL, code="conv-buffer-groups", evidence=_UNSEEN,
    demand="one group fits the convolution buffer's {high} banks, but all channels together may have to")

DECONV_KERNEL = Limit(
    "deconv-kernel", "ConvTranspose", "each side of the kernel must be {range}, or 64, 96 or 128 by 1", _RETRAIN,
    _GUIDE, high=32)
DECONV_STRIDE = replace(
    DECONV_KERNEL, code="deconv-stride", demand="each stride must be {range}, or 64, 96 or 128 by 1")
DECONV_LONG_SIDES = (64, 96, 128)
DECONV_SQUARE = Limit(
    "deconv-square", "ConvTranspose", "square kernels and strides of {range} are disabled", _RETRAIN, _GUIDE,
    low=23, high=32)
DECONV_PAD = Rule("deconv-pad", "ConvTranspose", "pads must be 0", _RETRAIN, f"{_GUIDE}; {_LOGS}")
DECONV_PAD_STRIDE_1 = Rule(
    "deconv-pad-stride-1", "ConvTranspose", "pads should be 0 at stride 1 too", _TRY,
    "the guide forbids them, yet one was built on JetPack 6.2", "uncertain")
DECONV_GROUP = Rule("deconv-group", "ConvTranspose", "there must be one group", _RETRAIN, _GUIDE)
DECONV_DILATION = Rule("deconv-dilation", "ConvTranspose", "dilation must be 1", _RETRAIN, _GUIDE)
DECONV_OUTPUT_PADDING = Rule(
    "deconv-output-padding", "ConvTranspose", "output padding becomes Constant layers, which DLA lacks", _RETRAIN,
    _NO_CONSTANTS)

POOL_WINDOW = Limit(
    "pool-window", _POOLS, "each side of the window must be {range}", _RETRAIN,
    f"{_GUIDE}; {_LOGS}. One NVIDIA sample says that ResNet-50's two pools fail on 10.x; others build them", high=8)
POOL_STRIDE = Limit("pool-stride", _POOLS, "each stride must be {range}", _RETRAIN, _GUIDE, high=16)
POOL_PAD = Limit("pool-pad", _POOLS, "each pad must be {range}", _RETRAIN, _GUIDE, low=0, high=7)
POOL_COUNT_PAD = Rule(
    "pool-count-pad", "AveragePool", "a padded average must count its padding (count_include_pad=1)", _RETRAIN,
    f"{_GUIDE} for Xavier; for Orin, {_UNVERIFIED}")
POOL_CEIL_MODE = Rule("pool-ceil-mode", _POOLS, "ceil_mode may be refused", _TRY, _UNSEEN, "uncertain")
POOL_DILATION = Rule("pool-dilation", _POOLS, "TensorRT has no dilated pool", _RETRAIN, _PARSER)

CLIP_MAX = Limit(
    "clip-bounds", "Clip", "only a minimum of 0 with a maximum of {range} is known to work", _TRY, _GUIDE, "uncertain",
    high=127)
CLIP_EMPTY_BOUND = Rule(
    "clip-empty-bound", "Clip", "an empty input becomes a Constant layer, which DLA lacks", "Give it both bounds.",
    _NO_CONSTANTS)
PRELU = Rule(
    "prelu", "PRelu", "its slope becomes a Constant layer, which DLA lacks", "Write it with Relu and scales.",
    f"{_NO_CONSTANTS}, though {_LIST} has PRelu")
TRAINING_MODE = Rule(
    "training-mode", "BatchNormalization", "statistics must be fixed", "Export the model in evaluation mode.", _GUIDE)
CONSTANT_OPERAND = Rule(
    "constant-operand", _ARITHMETIC, "a constant operand becomes a Constant layer, which DLA lacks",
    "Write it as a BatchNormalization, or fold it into the convolution.", f"{_NO_CONSTANTS}; NVIDIA's DLA FAQ")
BROADCAST = Rule(
    "broadcast", _ARITHMETIC, "shapes must be equal, or one NxCx1x1 or Nx1x1x1", _RETRAIN,
    f"{_GUIDE}; partly {_UNVERIFIED}")
CHANNEL_BROADCAST = Rule(
    "channel-broadcast", _ARITHMETIC, "broadcasting from NxCx1x1 or Nx1x1x1 may be refused", _TRY, _UNVERIFIED,
    "uncertain")
MIN = Rule("min", "Min", "Min may be refused", _TRY, f"the guide allows it, {_LIST} does not", "uncertain")
LATE_OPERATOR = Rule(
    "late-operator", _LATE_OPERATORS, "this release of TensorRT has no DLA layer for it", _CUT, _LIST,
    before=_LATE_RELEASE)
UNPROVEN_OPERATOR = Rule(
    "unproven-operator", _LATE_OPERATORS, "it is listed as supported, but may be refused", _TRY,
    f"{_LIST}; no build seen", "uncertain", since=_LATE_RELEASE)
FP16_DIV_POW = Rule(
    "fp16-div-pow", "Div, Pow", "DLA has no FP16 form of it", _CUT, f"{_LOGS} from 8.6.2 and 10.3",
    precisions=("fp16",), since=_LATE_RELEASE)
FP16_EQUAL = Rule("fp16-equal", "Equal", "Equal needs INT8", _CUT, _GUIDE, precisions=("fp16",))
COMPARISON_CAST = Rule(
    "comparison-cast", "Equal, Greater, Less", "its result must go straight into a Cast to real numbers", _CUT, _GUIDE)

CONCAT_AXIS = Rule("concat-axis", "Concat", "only channels (axis 1) can be joined", _CUT, f"{_GUIDE}; {_LOGS}")
CONCAT_INPUTS = Rule("concat-inputs", "Concat", "it needs two or more inputs", "Remove it.", _GUIDE)
CONCAT_CONSTANT = Rule(
    "concat-constant", "Concat", "a constant input becomes a Constant layer, which DLA lacks", _CUT, _NO_CONSTANTS)
SLICE_INDICES = Rule(
    "slice-indices", "Slice", "it needs `axes` and no empty input, and from TensorRT 10 on, INT32 indices",
    "Give it INT32 starts, ends, axes and steps, or use Split.", f"{_PARSER}; {_LOGS} from 10.3")
CHANNEL_GRID = 16
SLICE_GRID = Rule(
    "slice-grid", _SLICES, f"a cut between channels that is not at a multiple of {CHANNEL_GRID} may be refused", _TRY,
    "the guide allows it, but every build seen cuts on that grid", "uncertain")
SLICE_STEP = Rule("slice-step", "Slice", "the step must be 1", _RETRAIN, _GUIDE)
SLICE_BATCH = Rule("slice-batch", _SLICES, "the batch cannot be sliced", _CUT, _GUIDE)
PAD = Rule("pad", "Pad", "TensorRT has no DLA layer for it", _RETRAIN, f"{_LIST}; {_PARSER}", before=(10, 4))
PAD_MODE = Rule("pad-mode", "Pad", "only zeros can be filled in, or wrapped", _RETRAIN, "NvInfer.h", since=(10, 4))
PAD_FILL = Rule(
    "pad-fill", "Pad", "filling with zeros may be refused", _TRY, "NvInfer.h allows it; no build seen", "uncertain",
    since=(10, 4))
SHUFFLE_BATCH = Rule("shuffle-batch", _SHUFFLES, "the batch axis must stay as it is", _CUT, _UNVERIFIED)
SHUFFLE_NEIGHBOUR = Rule(
    "shuffle-neighbour", _SHUFFLES, "it cannot be joined directly to a Slice, Split or Concat", _CUT,
    f"{_LOGS} from JetPack 5 and 6", before=(11,))
SHUFFLE_NEIGHBOUR_11 = replace(
    SHUFFLE_NEIGHBOUR, code="shuffle-neighbour-11", demand="joining it to a Slice, Split or Concat may be refused",
    evidence="refused by earlier releases; no build seen", verdict="uncertain", since=(11,), before=None)
XAVIER_LAYER = Rule(
    "layer-xavier", f"{_SLICES}, {_SHUFFLES}", "Xavier may refuse it", _TRY, _UNSEEN, "uncertain", chips=("xavier",))

RESIZE_SIZES = Rule("resize-sizes", "Resize", "it needs `scales`, not `sizes`", "Export it with scales.", _GUIDE)
RESIZE_SCALES = Rule("resize-scales", "Resize", "only H and W can grow, by whole factors", _CUT, _GUIDE)
RESIZE_NEAREST = Limit("resize-nearest", "Resize", "nearest factors must be {range}", _RETRAIN, _GUIDE, high=32)
RESIZE_LINEAR = Limit("resize-linear", "Resize", "linear factors must be {range}", _CUT, _GUIDE, high=4)
RESIZE_MODES = (
    ("nearest", "asymmetric", "floor"),
    ("nearest", "half_pixel", "round_prefer_floor"),
    ("nearest", "half_pixel", "round_prefer_ceil"),
    ("linear", "half_pixel"),
    ("linear", "pytorch_half_pixel"),
)
RESIZE_MODE = Rule(
    "resize-mode", "Resize", f"the modes must be one of {', '.join('/'.join(modes) for modes in RESIZE_MODES)}",
    "Export it with align_corners=False, or cut the model before it with {outputs}.", f"{_GUIDE}; {_PARSER}")

SOFTMAX_XAVIER = Rule("softmax-xavier", "Softmax", "Xavier has no Softmax", _CUT, _GUIDE, chips=("xavier",))
SOFTMAX_AXIS = Rule("softmax-axis", "Softmax", "the axis must be C, H or W", _CUT, _GUIDE)
SOFTMAX_VECTOR = Rule(
    "softmax-vector", "Softmax", "every other dimension, the batch too, must be 1", _CUT, _GUIDE, before=(8, 5))
SOFTMAX_LENGTH = Limit(
    "softmax-length", "Softmax", "unless the other two of C, H and W are 1, the axis must be {range} long", _CUT,
    _GUIDE, high=1024)
SOFTMAX_NEIGHBOUR = Rule(
    "softmax-neighbour", "Softmax", "it ends in a Shuffle layer, which may be refused before a Slice, Split or Concat",
    _TRY, f"{_PARSER}; other Shuffles were refused there", "uncertain")
LRN_SIZES = (3, 5, 7, 9)
LRN_SIZE = Rule("lrn-size", "LRN", f"the size must be one of {', '.join(map(str, LRN_SIZES))}", _RETRAIN, _GUIDE)
DENSE = Rule(
    "dense", "Gemm, MatMul", "the reshapes around a fully connected layer need the GPU",
    "Write it as a 1x1 convolution.", _LOGS)
MATMUL = Rule(
    "matmul", "Gemm, MatMul", "DLA multiplies only by constant weights, so it has no attention",
    "Retrain with convolutions in its place.", f"{_LIST}; {_LOGS}")

_WHOLE = "a whole loadable"
ONE_BATCH = Rule("one-batch", _WHOLE, "all its tensors must have one batch size", _RETRAIN, _GUIDE)
ONE_GRAPH = Rule(
    "one-graph", _WHOLE, "TensorRT may not make one loadable of unconnected pieces",
    "If it does not, build each piece by itself with {outputs}.", _LOGS, "uncertain")
NO_LAYERS = Rule("no-layers", _WHOLE, "it needs a layer that computes", "Run this model in ONNX Runtime.", _GUIDE)
MANY_LAYERS = Limit(
    "many-layers", _WHOLE, "no build of more than {high} layers is known", _TRY,
    "no limit is documented; the largest build in a public log has 299", "uncertain", high=1000)
LITTLE_ON_DLA = Limit(
    "little-on-dla", "a split model", "a build is of use only with {low}% or more of the multiply-accumulates on DLA",
    "Run this model on the GPU, or have it built all the same ({no_check}).", "our own bar", low=10, high=100)
WEIGHT_POOL = Rule(
    "weight-pool", _WHOLE, "its weights must fit the global DRAM pool", "Raise {global_dram}, or use INT8.", _GUIDE)
TENSOR_POOL = Rule(
    "tensor-pool", _WHOLE, "each intermediate tensor must be smaller than the local DRAM pool, and than 1 GiB",
    "Use a smaller input or batch ({shape}) or INT8, or raise {local_dram}.", _GUIDE)
MAX_TENSOR_BYTES = 1 << 30
LIVE_TENSOR_POOL = replace(
    TENSOR_POOL, code="live-tensor-pool", demand="the tensors in use at one time may not fit the local DRAM pool",
    evidence="our estimate, which ignores layer fusion", verdict="uncertain")
TENSOR_SUM = replace(
    LIVE_TENSOR_POOL, code="tensor-sum", demand="all intermediate tensors together may have to be under 1 GiB",
    remedy="Use a smaller input or batch ({shape}), or INT8.", evidence="NvInfer.h; our sum ignores layer fusion")
HWC4_GROUPS = Limit(
    "hwc4-input", _WHOLE,
    "a dla_hwc4 input has 1, 3 or 4 channels, and feeds one undilated convolution of {range} groups",
    "Choose another {input_format}.", f"{_GUIDE}; for dilation, the open NVDLA compiler", high=4)
INT8_RANGES = Rule(
    "int8-ranges", "Concat", "an INT8 output has one scale, which erases the smaller values",
    "Choose an FP16 {output_format}, or take its inputs with {outputs}.", f"{_GUIDE}; arithmetic", precisions=("int8",))
LOADABLES = Limit("loadables", "a split model", "a core holds at most {high} loadables", _RETRAIN, _GUIDE, high=16)
# fmt: on

RULES = tuple(value for value in tuple(globals().values()) if isinstance(value, Rule))
