"""The sets of ONNX operators that the compiler tells apart, one name for each meaning."""

# By what they compute.

QDQ = ("QuantizeLinear", "DequantizeLinear")
CONVOLUTIONS = ("Conv", "ConvTranspose")
MATRIX_PRODUCTS = ("Gemm", "MatMul")
PRODUCTS = (*CONVOLUTIONS, *MATRIX_PRODUCTS)
"""They multiply and accumulate."""
RECURRENT = ("RNN", "GRU", "LSTM")
TRAINED = (*PRODUCTS, "BatchNormalization")
"""Training sets their parameters, and so the range of their results."""
WINDOW_POOLS = ("MaxPool", "AveragePool")
GLOBAL_POOLS = ("GlobalMaxPool", "GlobalAveragePool")
POOLS = (*WINDOW_POOLS, *GLOBAL_POOLS)
DLA_POOLS = (*WINDOW_POOLS, "GlobalMaxPool")
"""The pools that can be in a loadable."""
WINDOWED = (*CONVOLUTIONS, *WINDOW_POOLS, "LpPool")
"""They have a kernel, strides and pads."""
NCHW_ONLY = (*CONVOLUTIONS, *POOLS, "BatchNormalization", "LRN", "SpaceToDepth", "DepthToSpace")
"""They take the second axis for the channels, and the rest for the image."""
NORMS = ("LayerNormalization", "InstanceNormalization")
"""They normalize by the statistics of their own input."""
REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin")
LONG_SUMS = ("GlobalAveragePool", "ReduceMean", "ReduceSum")
"""They add up whole axes."""
AVERAGES = (*LONG_SUMS, "AveragePool")
"""Their result is a mean, or a multiple of one."""
SHRINKING = (*POOLS, "ReduceMean", "ReduceMax")
"""They summarize a feature map in fewer values."""
POINTWISE = (
    *("Relu", "LeakyRelu", "Sigmoid", "Tanh", "Clip", "Abs", "Neg", "HardSigmoid", "HardSwish", "Gelu"),
    *("Sin", "Cos"),
)
"""The same function of each number, wherever it lies."""
SMOOTH = ("Erf", "Exp", "Softplus", "Softsign", "Elu", "Celu", "Selu", "Mish")
"""Further pointwise functions, which DLA has no layer for."""
BY_AXIS = ("Concat", "Split", "Softmax", "Gather")
"""They work along the one axis that their `axis` attribute names."""
DLA_ARITHMETIC = ("Add", "Sum", "Sub", "Mul", "Max", "Min", "Div", "Pow")
"""The arithmetic that DLA's elementwise layer does."""
ARITHMETIC = (*DLA_ARITHMETIC, "Mean")
"""They combine real operands element by element, with broadcasting."""
COMPARISONS = ("Equal", "Greater", "Less")
ELEMENTWISE = (*DLA_ARITHMETIC, *COMPARISONS)
"""All that becomes an elementwise layer of DLA's."""
COSTLY_FOR_EACH_VALUE = ("Softmax", "Sigmoid", "Tanh", "LRN", "Gelu", "Erf", "Exp", "Log", "Softplus", "Elu", "Resize")
"""On a CPU their arithmetic takes longer than their memory traffic, though they multiply no matrices."""
CONTROL_FLOW = ("If", "Loop", "Scan")
RANDOM = ("RandomNormal", "RandomUniform", "RandomNormalLike", "RandomUniformLike", "Bernoulli", "Multinomial")
INTEGER_OPERATORS = ("QGemm", "ConvInteger", "MatMulInteger", "DynamicQuantizeLinear", "MatMulIntegerToFloat")
"""Besides the QLinear family, these make a model that is quantized without Q/DQ nodes."""

# By how they move numbers.

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
"""They keep their input's numbers in the same flat order."""
SHUFFLES = (*RESHAPES, "Transpose")
"""What TensorRT calls a shuffle layer."""
BLOCK_MOVES = ("SpaceToDepth", "DepthToSpace")
PERMUTATIONS = (*SHUFFLES, *BLOCK_MOVES)
"""Their result holds each number of their input once."""
PACKING = (*SHUFFLES, "Cast")
"""Packing does them at no cost, at a loadable's inputs and outputs."""
SLICES = ("Slice", "Split")
SLICE_OR_CONCAT = (*SLICES, "Concat")
DLA_MOVES = (*SLICES, "Reshape", "Transpose", "Identity")
"""The layers of a loadable that only move the numbers of one tensor."""
MOVES_CODES = (*PERMUTATIONS, "MaxPool", "Slice")
"""Exporters put them between a QuantizeLinear and its DequantizeLinear."""

# By what they do to ranges and rounding errors.

ALWAYS_FP16 = ("Sigmoid", "Tanh", "Softmax", "LRN")
"""DLA computes them in FP16, even in an INT8 loadable."""
TAKES_ACTIVATION = (*CONVOLUTIONS, "BatchNormalization", *ELEMENTWISE)
"""DLA can apply a Relu or Clip to their result before it stores it."""
KEEPS_FACTOR = ("Relu", "LeakyRelu", "PRelu", "Abs", "Resize", "Identity", *DLA_POOLS)
"""f(gx) = g f(x) for any positive factor, channel by channel."""
SHARES_FACTOR = ("Add", "Sum", "Sub", "Max", "Min")
"""f(gx, gy) = g f(x, y) for any positive factor."""
NO_LARGER = (*DLA_POOLS, *DLA_MOVES, "Concat", "Resize", "Relu", "Clip", "Abs", "Max", "Min")
"""In a loadable, their result is no larger in magnitude than their inputs."""
COMMUTES_WITH_SATURATION = (*DLA_MOVES, "MaxPool", "Concat", "Relu", "Clip")
EXACT = (*DLA_MOVES, "Concat", "MaxPool", "Max", "Min", "Relu", "Abs")
"""They round nothing: whatever type holds their inputs holds their result."""
SUMMING = (*TRAINED, "Add", "Sub", *LONG_SUMS)
"""They add up terms, which may cancel and leave the rounding errors."""
SQUASHING = ("Sigmoid", "Tanh", "Softmax")
"""They map any input smoothly into a fixed range."""
BOUNDED = (*SQUASHING, "Clip")
"""The layers of a loadable that can make a gate: their result is bounded whatever their input."""
UNIT_RANGE = ("Sigmoid", "HardSigmoid", "Softmax")
"""Their result lies between 0 and 1."""
KEEPS_PROBABILITIES = (*PACKING, *SLICE_OR_CONCAT, *SHRINKING, *BLOCK_MOVES, "Gather", "Resize", "Sqrt")
"""Their result holds probabilities if any of their inputs does."""
DISCONTINUOUS = (
    *("ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "TopK", "Hardmax"),
    *("Floor", "Ceil", "Round", "Sign", "Mod", "ThresholdedRelu", "Shrink", *CONTROL_FLOW),
)
"""They can turn a tiny change into a large one."""
