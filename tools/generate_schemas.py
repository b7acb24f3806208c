"""Write the table of operand types for every op of the torch dialect, from PyTorch's operator registry."""

import json
from pathlib import Path

import torch
from torch_mlir.dialects import torch as dialect

TABLE = Path(__file__).parent.parent / "src" / "confluir" / "ir" / "schemas.json"


def describe(argument):
    entry = [argument.name, str(argument.type)]
    return [*entry, argument.default_value] if argument.has_default_value() else entry


def render():
    known = {getattr(op, "OPERATION_NAME", "").removeprefix("torch.") for op in vars(dialect).values()}
    rows = {}
    for schema in torch._C._jit_get_all_schemas():
        name = ".".join(filter(None, [*schema.name.split("::"), schema.overload_name]))
        if name in known and name.startswith(("aten.", "prim.", "prims.")):
            rows[name] = [describe(argument) for argument in schema.arguments]
    return "{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(rows[name])}" for name in sorted(rows)) + "\n}\n"


if __name__ == "__main__":
    TABLE.write_text(render())
