"""Refuses misspelt names in a provider's patterns: an op's would match nothing, and an argument's everything."""

from difflib import get_close_matches
from importlib import import_module
from importlib.util import find_spec

from confluir import dtypes
from confluir.errors import CompileError
from confluir.ir import schemas
from confluir.lowering.registry import ops_with_rules
from confluir.offload.patterns import Op
from confluir.offload.provider import Provider

_SLIP = 0.75  # how alike two names are if one is a slip for the other, by difflib's measure


def check_names(provider: Provider) -> None:
    ops = [op for pattern in provider.patterns for op in pattern.ops]
    problems = [
        *_unknown_ops({*provider.keep_whole, *(name for op in ops for name in op.names)}),
        *(problem for op in ops for problem in _unknown_arguments(op)),
        *_unknown_dtypes({name for pattern in provider.patterns for name in pattern.dtypes}),
    ]
    if problems:
        raise CompileError(f"in a pattern of the provider {provider.name}, {problems[0]}")


def _unknown_ops(names: set[str]) -> list[str]:
    table = schemas.table()
    # `aten.add` is one of these. The op on tensors is `aten.add.Tensor`.
    on_numbers = {name for name, schema in table.items() if not any("Tensor" in row[1] for row in schema.results)}
    known = usual = (table.keys() | ops_with_rules()) - on_numbers
    if names <= known:
        return []
    if has_torch := find_spec("torch") is not None:
        known = usual | {name.replace("::", ".") for name in import_module("torch")._C._dispatch_get_all_op_names()}
    namespaces = {name.partition(".")[0] for name in known}
    problems = []
    for name in sorted(names - known):
        namespace, _, rest = name.partition(".")
        if namespace in namespaces:
            overloads = sorted(other for other in usual if other.startswith(f"{name}."))
            likely = overloads or get_close_matches(name.lower(), known, n=1, cutoff=0.9)
            is_wrong = has_torch or bool(likely)  # only torch has the whole list
        else:
            # Otherwise it is the op of a library that this program does not load.
            nearby = get_close_matches(namespace, namespaces, cutoff=_SLIP)
            likely = [f"{other}.{rest}" for other in nearby if f"{other}.{rest}" in known]
            is_wrong = bool(likely)
        if is_wrong:
            advice = f"; did you mean {' or '.join(likely)}?" if likely else ""
            problems.append(f"there is no op on tensors called {name}{advice}")
    return problems


def _unknown_arguments(op: Op) -> list[str]:
    if not schemas.table().keys() >= set(op.names):
        return []
    known = {row[0]: None for name in op.names for row in schemas.table()[name].operands}
    owner = " or ".join(op.names)
    return [f"{owner} has no argument `{name}`, only {', '.join(known)}" for name in op.arguments if name not in known]


def _unknown_dtypes(names: set[str]) -> list[str]:
    known = [dtype.name for dtype in dtypes.ALL + dtypes.COMPLEX]
    return [f"there is no dtype {name!r}, only {', '.join(known)}" for name in names if name not in known]
