"""What flows from a frontend to the code generator."""

from dataclasses import dataclass, replace

from torch_mlir import ir

from confluir.ir.context import main_function
from confluir.runtime.signature import Guard, Signature, Spec


@dataclass(frozen=True)
class Unit:
    """A module, with what its types cannot say: the formula of each dynamic size, and each argument's role."""

    module: ir.Module
    signature: Signature
    weights: tuple[Spec, ...]

    @property
    def arguments(self) -> tuple[Spec, ...]:
        """As the function takes them."""
        specs = self.signature.inputs + self.signature.state + self.weights
        is_split = any(spec.dtype.is_complex for spec in specs) and "complex" not in str(
            main_function(self.module).type
        )
        return tuple(spec.as_pairs for spec in specs) if is_split else specs

    def with_module(self, module: ir.Module, guards: tuple[Guard, ...] = ()) -> "Unit":
        known = {guard.condition for guard in self.signature.guards}
        merged = self.signature.guards + tuple(guard for guard in guards if guard.condition not in known)
        return replace(self, module=module, signature=replace(self.signature, guards=merged))
