"""The steps from a kernel's printed IR to what the code generator runs. Each rewrites a module in place."""

from collections.abc import Collection, Mapping

from torch_mlir import ir

from confluir.errors import InputError
from confluir.ir.context import create, main_function, nested_ops
from confluir.ir.helion_dialects import READ_ONLY

_SLICE_ATTRIBUTES = ("static_offsets", "static_sizes", "static_strides")


def bind_symbols(module: ir.Module, sizes: Mapping[str, int]) -> None:
    """Replace each `loom.get_symbol` by a constant."""
    for op in _ops(module, "loom.get_symbol"):
        name = op.attributes["symbol"].value
        if sizes.get(name, 0) < 1:
            raise InputError(f"{name}: expected a positive size, got {sizes.get(name, 'none')}")
        with ir.InsertionPoint(op), op.location:
            _replace(
                op, create("arith.constant", op.result.type, value=ir.IntegerAttr.get(op.result.type, sizes[name]))
            )


def resolve_phis(module: ir.Module) -> None:
    """The loops and branches already yield the merged values, so a `helion.phi` is its second operand."""
    for op in _ops(module, "helion.phi"):
        _replace(op, op.operands[1])


def host_buffers(module: ir.Module, overlapping: Collection[int] = ()) -> None:
    """Turn the tensor arguments into strided buffers that are updated in place, and return nothing.

    `overlapping` lists the arguments that share memory with one that is stored to.
    """
    function = main_function(module)
    block = function.regions[0].blocks[0]
    given = function.attributes["arg_attrs"] if "arg_attrs" in function.attributes else [{}] * len(block.arguments)
    attributes = [{item.name: item.attr for item in own} for own in given]
    terminator = block.operations[len(block.operations) - 1]
    ir.Operation.create("func.return", ip=ir.InsertionPoint(terminator), loc=terminator.location)
    terminator.erase()
    for position, argument in enumerate(block.arguments):
        if isinstance(argument.type, ir.RankedTensorType):
            is_written = _to_buffer(argument)
            if not is_written and position not in overlapping:
                attributes[position][READ_ONLY] = ir.UnitAttr.get()
    function.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(own) for own in attributes])
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(block.arguments.types, []))


def _to_buffer(argument: ir.Value) -> bool:
    """Follow the versions of one tensor through stores and loops, all of which become the same memory."""
    tensor, buffer, is_written = argument.type, _strided(argument.type), False
    versions = [argument]
    for version in versions:
        version.set_type(buffer)
        for op, position in [(use.owner.operation, use.operand_number) for use in version.uses]:
            with ir.InsertionPoint(op), op.location:
                if (op.name, position) == ("tensor.extract_slice", 0):
                    _replace(op, create("bufferization.to_tensor", op.result.type, [_subview(op, 0, op.result.type)]))
                elif (op.name, position) == ("tensor.insert_slice", 1):
                    window = _subview(op, 1, op.operands[0].type)
                    create(
                        "bufferization.materialize_in_destination",
                        None,
                        [op.operands[0], window],
                        writable=ir.UnitAttr.get(),
                    )
                    versions.append(create("memref.cast", buffer, [version]))
                    _replace(op, versions[-1])
                    is_written = True
                elif op.name.startswith("helion.") and position == 0:
                    versions += [op.results[0]] * (op.name != "helion.load")
                    is_written |= op.name != "helion.load"
                elif (op.name, position) == ("tensor.dim", 0):
                    _replace(op, create("memref.dim", op.result.type, op.operands))
                elif (passed := _passed_on(op, position)) is not None:
                    versions += [value for value in passed if value not in versions]
                elif op.name not in ("memref.cast", "memref.subview", "memref.dim", "bufferization.to_tensor"):
                    op.operands[position] = create("bufferization.to_tensor", tensor, [version])
    return is_written


def _passed_on(op: ir.Operation, position: int) -> list[ir.Value] | None:
    """Where control flow takes this operand."""
    if op.name in ("affine.for", "scf.for", "scf.while"):
        from_end = position - len(op.operands)
        carriers = [op.results, *(region.blocks[0].arguments for region in op.regions)]
        return [values[len(values) + from_end] for values in carriers]
    if op.name in ("affine.yield", "scf.yield", "scf.condition"):
        return [op.parent.results[position - (op.name == "scf.condition")]]
    return None


def _subview(op: ir.Operation, whole: int, part: ir.Type) -> ir.Value:
    segments = ir.DenseI32ArrayAttr.get(list(op.attributes["operandSegmentSizes"])[whole:])
    attributes = {name: op.attributes[name] for name in _SLICE_ATTRIBUTES}
    return create(
        "memref.subview", _strided(part), list(op.operands)[whole:], operandSegmentSizes=segments, **attributes
    )


def _strided(tensor: ir.Type) -> ir.Type:
    unknown = ir.ShapedType.get_dynamic_stride_or_offset()
    return ir.MemRefType.get(
        tensor.shape, tensor.element_type, ir.StridedLayoutAttr.get(unknown, [unknown] * tensor.rank)
    )


def _ops(module: ir.Module, name: str) -> list[ir.Operation]:
    return [op for op in nested_ops(module.operation) if op.name == name]


def _replace(op: ir.Operation, value: ir.Value) -> None:
    op.result.replace_all_uses_with(value)
    op.erase()
