"""What torch's operators do, as data: their dtype rules, their classes and the ranges of their results.

An operator that is not in `OPERATORS` is not known to take any change of dtype.
Where releases or devices differ, the stricter rule stands. The autocast lists follow torch's autocast_mode.h and
autocast_mode.cpp.
"""

import ast
import math
from typing import Any, Literal, NamedTuple

from firstfault_engine.analysis import ranges
from firstfault_engine.analysis.ranges import INF, Range, fixed, rising

# What autocast does to the operands. "mostly fp32" depends on the release or on an argument. With
# "lowered inside" the operands have to agree as they come, and a product within then lowers them.
Policy = Literal["lower", "lowered inside", "fp32", "mostly fp32", "widest", "refused"]
ALL = ("*",)


class Operator(NamedTuple):
    result: Literal["widest", "first", "integers", "plain"] = "widest"
    matched: tuple[str, ...] = ()  # the parameters, in order, whose dtypes have to agree; "_" stands for any other
    role: Literal["computes", "writes", "compares", "multiplies", "normalizes"] = "computes"
    cpu: Policy | None = None
    cuda: Policy | None = None
    mixed_on: tuple[str, ...] = ()  # the devices where it takes a 16-bit input with fp32 parameters
    lacks: tuple[str, ...] = ()  # the dtypes that some device has no kernel for
    bf16_since: tuple[int, int] = (1, 10)


OPERATORS: dict[str, Operator] = {}


def _add(names: str, matched: str = "", **fields: Any) -> None:
    fields |= {"matched": tuple(matched.split())} if matched else {}
    OPERATORS.update({name: OPERATORS.get(name, Operator())._replace(**fields) for name in names.split()})


# Those that take any mix of dtypes.
_add(
    "abs absolute acos acosh asin asinh atan atanh ceil cos cosh deg2rad digamma erf erfc erfinv exp exp2 expm1 floor "
    "frac lgamma log log10 log1p log2 logit nan_to_num neg negative rad2deg reciprocal round rsqrt sgn sign sin sinc "
    "sinh sqrt square tan trunc add addcdiv addcmul atan2 clamp clamp_max clamp_min clip copysign dist div divide "
    "floor_divide fmax fmin fmod hypot kron logaddexp maximum minimum mul multiply outer pow remainder sub subtract "
    "true_divide where xlogy cosine_similarity pairwise_distance"
)
_add(
    "celu elu gelu glu gumbel_softmax hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu relu6 "
    "selu sigmoid silu softmin softplus softshrink softsign tanh tanhshrink threshold alpha_dropout dropout dropout1d "
    "dropout2d dropout3d embedding max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d "
    "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool1d adaptive_max_pool2d pixel_shuffle pixel_unshuffle"
)
_add(
    "amax amin aminmax cummax cummin cumprod cumsum diff kthvalue logcumsumexp logsumexp matrix_norm max mean median "
    "min msort nanmean nansum norm prod renorm sort std std_mean sum topk trace unique var var_mean vector_norm"
)
_add(
    "broadcast_to cat chunk clone column_stack concat concatenate contiguous cpu cuda detach diag diag_embed diagonal "
    "dstack expand expand_as flatten flip fliplr flipud fold gather hstack index_select masked_select moveaxis movedim "
    "narrow pad permute pin_memory ravel rearrange reduce repeat repeat_interleave requires_grad reshape reshape_as "
    "roll rot90 select split squeeze stack swapaxes swapdims t take take_along_dim tensor_split tile transpose tril "
    "triu unbind unflatten unfold unsqueeze view view_as vstack"
)
_add(
    "as_tensor bernoulli empty_like exponential full_like new new_empty new_full new_ones new_tensor new_zeros "
    "ones_like rand_like randn_like tensor uniform zero zeros_like"
)
_add("copy fill fill_diagonal index_fill masked_fill softmax log_softmax normalize interpolate", result="first")
_add("rms_norm reflection_pad", result="first")
_add(
    "all any argmax argmin argsort bincount bucketize count_nonzero eq ge gt isfinite isin isinf isnan isneginf "
    "isposinf le logical_and logical_not logical_or logical_xor lt multinomial ne nonzero one_hot randint randperm "
    "searchsorted signbit tril_indices triu_indices",
    result="integers",
)
_add(
    "data_ptr dim element_size get_device is_contiguous is_floating_point item ndimension nelement numel size stride "
    "tolist",
    result="plain",
)

# Those whose operands have to agree. `equal` would take a mix, but then answers otherwise.
_add("allclose equal", "input other", role="compares", result="plain")
_add("isclose", "input other", role="compares", result="integers")
_add("assert_close", "actual expected", role="compares", result="plain")
_add("index_add index_copy index_reduce", "input _ _ source", role="writes", result="first")
_add("scatter scatter_add scatter_reduce", "input _ _ src", role="writes", result="first")
_add("masked_scatter put", "input _ source", role="writes", result="first")
_add("index_put", "input _ values", role="writes", result="first")
_add("normal", "mean std")
_add("lerp", "input end weight")
_add("cross dot vdot", "input other")
_add("tensordot", "a b")
_add("heaviside", "input values")
_add("grid_sample", "input grid")
_add("cdist", "x1 x2")
_add("bilinear", "input1 input2 weight bias")
_add("einsum chain_matmul multi_dot addmm addmv addr addbmm baddbmm matmul mm bmm mv vecdot", "*", role="multiplies")
_add("linear conv1d conv2d conv3d", "input weight bias", role="multiplies")
_add("conv_transpose1d conv_transpose2d conv_transpose3d", "input weight bias", role="multiplies")
_add("prelu", "input weight", role="multiplies")
_add("scaled_dot_product_attention", "query key value", role="multiplies", result="first")
_add("lstm", "*", role="multiplies")
_add("multi_head_attention_forward", "query key value _ _ in_proj_weight", role="multiplies")
_add("layer_norm group_norm", "input _ weight bias", role="normalizes", result="first", mixed_on=("cpu",))
_add(
    "batch_norm instance_norm",
    "input running_mean running_var weight bias",
    role="normalizes",
    result="first",
    mixed_on=("cpu", "cuda"),
)

# Many losses take a mix in the forward pass, and refuse it in the backward pass of some release.
_LOSSES = {
    "mse_loss l1_loss smooth_l1_loss huber_loss kl_div poisson_nll_loss soft_margin_loss": "input target",
    "binary_cross_entropy": "input target weight",
    "binary_cross_entropy_with_logits": "input target weight _ _ _ pos_weight",
    "cross_entropy nll_loss": "input _ weight",
    "cosine_embedding_loss margin_ranking_loss": "input1 input2",
    "triplet_margin_loss": "anchor positive negative",
    "hinge_embedding_loss": "input target",
    "multi_margin_loss": "input",
}
for _names, _matched in _LOSSES.items():
    _add(_names, _matched, cpu="fp32", cuda="fp32")
_add("multilabel_soft_margin_loss", "input target")

_add("solve", "*")
_add(
    "avg_pool3d cdist det eigh inv inverse multi_margin_loss pdist pinverse qr quantile solve svd svdvals",
    lacks=("fp16", "bf16"),
)
_add("numpy", result="plain", lacks=("bf16",))
_add("interpolate tril triu", bf16_since=(2, 1))

# Autocast.
_add(" ".join(name for name, known in OPERATORS.items() if known.role == "multiplies"), cpu="lower", cuda="lower")
_add("addmv addr mv", cpu=None)
_add("chain_matmul multi_dot", cpu="lowered inside")
_add("lstm", cpu="refused")  # oneDNN has no 16-bit LSTM for most processors
_add(
    "acos asin cosh erfinv exp expm1 log log10 log1p log2 reciprocal rsqrt sinh tan pow square softplus layer_norm "
    "group_norm cosine_similarity dist pdist renorm logsumexp softmax softmin gumbel_softmax log_softmax cumprod "
    "cumsum prod sum norm vector_norm matrix_norm normalize pairwise_distance cdist multilabel_soft_margin_loss",
    cuda="fp32",
)
_add("avg_pool3d cdist eigh grid_sample inv inverse max_pool3d pinverse prod qr quantile solve svd svdvals", cpu="fp32")
_add("trace", cpu="fp32")
_add("interpolate rms_norm", cuda="mostly fp32")
_add("reflection_pad", cpu="mostly fp32")
_add("addcdiv addcmul atan2 bilinear cross dot grid_sample index_put scatter_add tensordot vdot", cuda="widest")
_add("cat concat concatenate stack column_stack dstack hstack vstack roll index_copy", cpu="widest")
_add("binary_cross_entropy", cuda="refused")


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Other spellings.
SYNONYMS = {
    "multiply": "mul", "divide": "div", "true_divide": "div", "subtract": "sub", "clip": "clamp", "concat": "cat",
    "concatenate": "cat", "swapaxes": "transpose", "swapdims": "transpose", "moveaxis": "movedim", "negative": "neg",
    "ger": "outer",
}  # fmt: skip
SYMBOLS: dict[type, str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.MatMult: "matmul", ast.Pow: "pow",
    ast.FloorDiv: "floor_divide", ast.Mod: "remainder",
}  # fmt: skip

# Classes. "getitem", "T" and "mT" stand for the subscript and the attributes.
TRANSPOSES = names("transpose permute t T mT movedim")
# These move or repeat elements, and keep the dtype.
VIEWS = TRANSPOSES | names(
    "view view_as reshape reshape_as flatten unflatten squeeze unsqueeze expand expand_as contiguous clone detach "
    "rearrange repeat repeat_interleave getitem narrow select flip roll gather index_select tril triu pad cuda cpu"
)
PARTS = names("chunk split unbind tensor_split")
COPIES = names("tile unfold broadcast_to pin_memory requires_grad eval train")  # like views, but no fix looks through
JOINS = names("cat stack hstack vstack")
CASTS = names("to type type_as float double half bfloat16")
INTEGER_CASTS = names("long int short bool byte")
ARITHMETIC = names("add sub mul div neg")
CLAMPS = names("clamp clamp_min clamp_max maximum minimum max min")
BINARY = (ARITHMETIC | CLAMPS | names("pow outer")) - names("neg clamp max min")
COMPARISONS = names("eq ne ge gt le lt isnan isinf isfinite logical_and logical_or logical_not logical_xor one_hot")
FILLS = {"masked_fill": 2, "fill": 1, "fill_diagonal": 1, "index_fill": 3}  # with the position of the value
CONTRACTIONS = names("matmul bmm mm einsum dot mv")  # sums of products, and nothing else
PRODUCTS = names("matmul bmm mm baddbmm addmm einsum")  # the matrix products that attention is written with
MULTIPLIES = frozenset(name for name, known in OPERATORS.items() if known.role == "multiplies") | {"tensordot", "dot"}
REDUCTIONS = names("sum nansum prod mean max min amax amin norm vector_norm var std logsumexp")
POOLS = frozenset(f"{kind}avg_pool{axes}d" for kind in ("", "adaptive_") for axes in (1, 2, 3))
SOFTMAXES = names("softmax log_softmax")
NORMS = names("layer_norm rms_norm group_norm batch_norm instance_norm")
SHAPE_READS = names("shape size dim ndim numel device is_cuda")
FACTORIES = names("zeros ones empty full rand randn eye linspace logspace normal Tensor empty_strided")
COPYING_FACTORIES = names("tensor as_tensor asarray arange scalar_tensor")

# The result has the dtype of the first operand.
KEEPING_DTYPE = VIEWS | POOLS | SOFTMAXES | names(
    "abs amax amin chunk cos cumsum dropout exp fill_diagonal gelu identity leaky_relu log log1p logsigmoid logsumexp "
    "masked_fill mean nan_to_num nanmean norm normalize reciprocal relu round rsqrt sigmoid silu sin softmin softplus "
    "sort split sqrt square std sum tanh topk unbind var var_mean diagonal diag"
)  # fmt: skip

# The range of a result, from those of the operands. Sums, products, clamps and fills also need the call's shape.
RANGES: dict[str, ranges.Rule] = {
    "add": ranges.add,
    "sub": ranges.sub,
    "mul": ranges.mul,
    "div": ranges.div,
    "pow": ranges.power,
    "neg": ranges.neg,
    "abs": ranges.magnitude,
    "square": ranges.square,
    "rsqrt": ranges.rsqrt,
    "reciprocal": ranges.reciprocal,
    "relu": ranges.relu,
    "relu6": ranges.relu6,
    "sqrt": rising(math.sqrt, 0),
    "exp": rising(math.exp, zero="underflow"),
    "expm1": rising(math.expm1),
    "log": rising(math.log, 0, "unknown"),
    "log2": rising(math.log2, 0, "unknown"),
    "log10": rising(math.log10, 0, "unknown"),
    "log1p": rising(math.log1p, -1),
    "tanh": rising(math.tanh),
    "atan": rising(math.atan),
    "erf": rising(math.erf),
    "sigmoid": rising(ranges.logistic, zero="underflow"),
    "softplus": rising(ranges.softplus, zero="underflow"),
    "elu": rising(lambda x: x if x > 0 else math.expm1(x)),
    "gelu": ranges.gated(-0.171),
    "silu": ranges.gated(-0.279),
    "cross": lambda x: Range(zero=x.zero),
    "dropout": lambda x: ranges.mul(x, Range(0, 10)),  # for a rate of up to 0.9
    **dict.fromkeys(["maximum", "clamp_min"], ranges.maximum),
    **dict.fromkeys(["minimum", "clamp_max"], ranges.minimum),
    **dict.fromkeys(["max", "min", "amax", "amin", "topk", "sort", "max_pool2d"], ranges.same),
    **dict.fromkeys(["mean", "adaptive_avg_pool1d", "adaptive_avg_pool2d"], ranges.mean),
    **dict.fromkeys(["round", "floor", "ceil", "trunc"], ranges.whole),
    **dict.fromkeys(["pad", "tril", "triu"], lambda x: ranges.hull(x, ranges.exactly(0))),
    **dict.fromkeys(["softmax", "softmin", "gumbel_softmax"], fixed(ranges.PROBABILITY)),
    **dict.fromkeys(["log_softmax", "logsigmoid"], fixed(Range(-INF, 0))),
    **dict.fromkeys(["sin", "cos", "sign", "softsign", "normalize", "cosine_similarity"], fixed(ranges.UNIT)),
    **dict.fromkeys(["norm", "vector_norm", "var", "std", "cdist", "pdist", "dist"], fixed(ranges.SIZE)),
    **dict.fromkeys([*COMPARISONS, "bernoulli"], fixed(ranges.MASK)),
}
# Their rule holds only without further arguments, such as `alpha`.
RANGE_DEPENDS_ON_OPTIONS = names("add sub div softplus elu round")
INTEGER_RANGES = {
    "bool": ranges.MASK,
    **dict.fromkeys(["byte", "uint8"], Range(0, 255)),
    "int8": Range(-128, 127),
    **dict.fromkeys(["short", "int16"], Range(-32768, 32767)),
}
FACTORY_RANGES = {"zeros": ranges.exactly(0), "ones": ranges.exactly(1), "eye": ranges.MASK, "rand": Range(0, 1)}
# Their result has the axes of their operands.
ELEMENTWISE = (BINARY - {"outer"}) | NORMS | FILLS.keys() | names(
    "neg abs square sqrt rsqrt reciprocal exp expm1 log log2 log10 log1p tanh atan erf sigmoid softplus relu relu6 elu "
    "gelu silu leaky_relu dropout round floor ceil trunc sin cos sign clamp hardtanh where normalize logsigmoid "
    "nan_to_num tril triu"
)  # fmt: skip

LARGEST = {"fp16": 65504.0, "bf16": 3.3895e38, "fp32": 3.4028e38, "fp64": 1.797e308}

# The layers of torch.nn whose function is not their own name in snake case.
LAYER_FUNCTIONS = {
    "BCELoss": "binary_cross_entropy",
    "BCEWithLogitsLoss": "binary_cross_entropy_with_logits",
    "CrossEntropyLoss": "cross_entropy",
    "KLDivLoss": "kl_div",
    "LogSigmoid": "logsigmoid",
    "MultiLabelSoftMarginLoss": "multilabel_soft_margin_loss",
    "PoissonNLLLoss": "poisson_nll_loss",
    "SmoothL1Loss": "smooth_l1_loss",
    "Softmax2d": "softmax",
    "SyncBatchNorm": "batch_norm",
    "Upsample": "interpolate",
    "UpsamplingBilinear2d": "interpolate",
    "UpsamplingNearest2d": "interpolate",
}

# Code outside the project that takes tensors and models of any floating dtype: by the start of its dotted name, or
# by the name of a method where the object is unknown.
TOLERANT_LIBRARIES = (
    "builtins.", "logging.", "warnings.", "pprint.", "tqdm.", "loguru.", "wandb.", "mlflow.", "torchinfo.",
    "transformers.", "accelerate.", "peft.", "trl.", "diffusers.", "timm.", "einops.", "torchmetrics.",
    "torch.nn.init.", "torch.nn.utils.clip_grad", "torch.nn.utils.rnn.",
    "torch.optim.", "torch.utils.data.", "torch.utils.tensorboard.",
    "torch.autograd.grad", "torch.autograd.backward", "torch.is_", "torch.cuda.", "torch.distributed.all_reduce",
    "torch.distributed.broadcast", "torch.distributed.reduce",
)  # fmt: skip
TOLERANT_METHODS = frozenset({
    "debug", "info", "warning", "error", "log", "log_dict", "log_metric", "log_metrics", "print", "add_scalar",
    "add_scalars", "set_postfix", "set_description", "decode", "batch_decode", "step", "zero_grad", "eval", "train",
    "retain_grad", "load_state_dict", "backward", "generate",
})  # fmt: skip
# These make a numpy array of a tensor.
NUMPY_LIBRARIES = ("numpy.", "scipy.", "sklearn.", "pandas.", "matplotlib.", "seaborn.")
# These write a tensor or a model to a file, in its dtype.
SAVERS = frozenset(
    {
        "save",
        "save_file",
        "save_model",
        "save_pretrained",
        "savez",
        "savez_compressed",
        "tofile",
        "tobytes",
        "dump",
        "export",
        "push_to_hub",
    }
)
