"""The process in which upstream's passes and LLVM run, so that a native crash costs no more than this process."""

import codecs
import ctypes
import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from torch_mlir import ir
from torch_mlir.execution_engine import ExecutionEngine
from torch_mlir.passmanager import PassManager

from confluir.ir import locations
from confluir.ir.context import nested_ops, new_context, replace_op, to_bytecode, working_in


def run_passes(source: bytes, passes: Sequence[str]) -> bytes:
    return to_bytecode(_transform(source, passes))


def read_file(path: str) -> bytes:
    module = _parse_file(path)
    if sum(op.operation.name == "func.func" for op in module.body) > 1:
        for op in [op for op in nested_ops(module.operation) if op.name == "stablehlo.composite"]:
            replace_op(op, "func.call", {"callee": op.attributes["decomposition"]})
        PassManager.parse("builtin.module(inline{default-pipeline=},symbol-dce)").run(module.operation)
    return to_bytecode(module)


def _parse_file(path: str) -> ir.Module:
    """MLIR's parser refuses a byte-order mark."""
    with open(path, "rb") as file:
        if file.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
            return ir.Module.parseFile(path)
        module = ir.Module.parse(file.read())
    for op in nested_ops(module.operation):  # text that is parsed from memory has lines, but no name
        if isinstance(place := op.location, ir.FileLineColLoc) and place.filename == "-":
            op.location = ir.Location.file(path, place.start_line, place.start_col)
    return module


def compile_object(source: bytes, passes: Sequence[str], functions: Sequence[str]) -> bytes:
    ctypes.CDLL("libgcc_s.so.1", os.RTLD_GLOBAL)  # for the engine to find the helpers that LLVM calls
    module = _to_llvm(source, passes)
    engine = ExecutionEngine(module, opt_level=2, enable_pic=True)
    # The engine links what it compiles. That copy never runs, so any address will do for what is defined elsewhere.
    for op in module.body:
        if op.operation.name == "llvm.func" and not len(op.regions[0].blocks):
            engine.raw_register_runtime(op.attributes["sym_name"].value, ctypes.c_void_p(1))
    # Code is generated on the first lookup, and a symbol that is missing only shows as a null address.
    if not all(engine.raw_lookup(name) for name in functions):
        raise RuntimeError("LLVM could not link the generated code")
    with tempfile.TemporaryDirectory() as folder:
        engine.dump_to_object_file(f"{folder}/code.o")
        return Path(folder, "code.o").read_bytes()


def cross_compile_object(source: bytes, passes: Sequence[str], architecture: str) -> bytes:
    from confluir.ir import cross  # which needs an extra

    return cross.compile_for(architecture, _to_llvm(source, passes))


def _to_llvm(source: bytes, passes: Sequence[str]) -> ir.Module:
    """To verify the module after each of these passes would take as long as they do."""
    module = _transform(source, passes, verifies=False)
    module.operation.verify()
    return module


def _transform(source: bytes, passes: Sequence[str], verifies: bool = True) -> ir.Module:
    ir.Context.current.allow_unregistered_dialects = True  # the parent knows, and verifies, those defined in Python
    module = ir.Module.parse(source)
    manager = PassManager.parse(f"builtin.module({','.join(passes)})")
    manager.enable_verifier(verifies)
    manager.run(module.operation)
    return module


def _explain(error: Exception) -> str:
    diagnostics = getattr(error, "error_diagnostics", None)
    if not diagnostics:
        return str(error)[:2000]
    return "; ".join(f"{item.message[:500]} (at {_where(item.location)})" for item in diagnostics[:3])


def _where(location: ir.Location) -> str:
    # A diagnostic's location comes without its subclass.
    return locations.describe(ir.Location.from_attr(location.attr))


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what an interrupt means
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # some passes print
    jobs = {job.__name__: job for job in (run_passes, read_file, compile_object, cross_compile_object)}
    while True:
        context = new_context()  # while there is nothing else to do
        try:
            name, arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        with working_in(context):
            try:
                reply: bytes | str = jobs[name](*arguments)
            except Exception as error:
                reply = _explain(error)
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    serve()
