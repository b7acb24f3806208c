"""Write the table of operand types for every op of the torch dialect, from PyTorch's operator registry."""

import json
from pathlib import Path

import torch
from torch_mlir.dialects import torch as dialect

TABLE = Path(__file__).parent.parent / "src" / "confluir" / "ir" / "schemas.json"

# Ops that the dialect lacks but that have a rule, for builders to emit as a `torch.operator`.
BEYOND_THE_DIALECT = """
    _cdist_forward _native_batch_norm_legit.no_stats _native_batch_norm_legit_no_training
    _upsample_bicubic2d_aa.vec _upsample_bilinear2d_aa.vec
    _upsample_nearest_exact1d.vec _upsample_nearest_exact2d.vec _upsample_nearest_exact3d.vec
    upsample_bicubic2d.vec upsample_linear1d.vec upsample_nearest3d.vec upsample_trilinear3d.vec
    addmv all.dims angle cummax cummin digamma dist embedding_renorm erfc histc hypot i0 index_reduce lgamma
    isin.Scalar_Tensor isin.Tensor_Scalar isin.Tensor_Tensor median median.dim nanmedian nanmedian.dim put take vdot
    scatter.value_reduce searchsorted.Scalar searchsorted.Tensor sort.stable special_erfcx squeeze.dims
    _fft_c2c _fft_c2r _fft_r2c _linalg_det _unique2 gru.input lstm.input rnn_relu.input rnn_tanh.input
    _assert_async.msg index_add index_copy index_fill.int_Scalar index_fill.int_Tensor std_mean.correction
"""
_INTEGER_OPERANDS = "Tensor input, Tensor weight, int input_zero, int weight_zero, bool has_small_weights"
_WINDOWS = "int[] stride, int[] padding, int[] dilation, int groups"
OUR_OWN = [
    f"confluir::integer_convolution({_INTEGER_OPERANDS}, {_WINDOWS}) -> Tensor",
    f"confluir::integer_matmul({_INTEGER_OPERANDS}) -> Tensor",
    "confluir::rescale(Tensor self, float[] factors, Tensor bias, int zero, int low, int high, int dtype) -> Tensor",
    "confluir::fourier(Tensor[] parts, Tensor[] roots, int dim, int length, int sign, int kept, bool real) -> Tensor",
    "confluir::eliminate(Tensor[] matrices, str method) -> Tensor",
    "confluir::segments(Tensor self, Tensor borders, str kind) -> Tensor",
    "confluir::peak(Tensor self, int[] dim, bool keepdim) -> Tensor",
    "confluir::seeded(str kind, int[] size, int dtype, float first, float second, int seed) -> Tensor",
]


def describe_operand(argument):
    entry = [argument.name, str(argument.type)]
    return [*entry, argument.default_value] if argument.has_default_value() else entry


def describe(schema, in_dialect):
    entry = {
        "operands": [describe_operand(argument) for argument in schema.arguments],
        "results": [[result.name, str(result.type)] for result in schema.returns],
    }
    optional = {
        "keyword_only": sum(argument.kwarg_only for argument in schema.arguments),
        "lengths": {argument.name: argument.N for argument in schema.arguments if argument.N},
        "is_foreign": not in_dialect,
    }
    return entry | {key: value for key, value in optional.items() if value}


def render():
    known = {getattr(op, "OPERATION_NAME", "").removeprefix("torch.") for op in vars(dialect).values()}
    ours = {schema.partition("(")[0].replace("::", ".") for schema in OUR_OWN}
    wanted = known | ours | {f"aten.{name}" for name in BEYOND_THE_DIALECT.split()}
    rows = {}
    for schema in [*torch._C._jit_get_all_schemas(), *map(torch._C.parse_schema, OUR_OWN)]:
        name = ".".join(filter(None, [*schema.name.split("::"), schema.overload_name]))
        if name in wanted and name.startswith(("aten.", "prim.", "prims.", "confluir.")):
            rows[name] = describe(schema, name in known)
    return "{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(rows[name])}" for name in sorted(rows)) + "\n}\n"


if __name__ == "__main__":
    TABLE.write_text(render())
