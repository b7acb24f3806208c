"""What flows from a frontend to the code generator."""

from dataclasses import dataclass, replace

from torch_mlir import ir

from confluir.runtime.signature import Guard, Signature, Spec


@dataclass(frozen=True)
class Unit:
    """A module, with what its types cannot say: the formula of each dynamic size, and each argument's role."""

    module: ir.Module
    signature: Signature
    weights: tuple[Spec, ...]

    @property
    def arguments(self) -> tuple[Spec, ...]:
        return self.signature.inputs + self.signature.state + self.weights

    def with_module(self, module: ir.Module, guards: tuple[Guard, ...] = ()) -> "Unit":
        known = {guard.condition for guard in self.signature.guards}
        merged = self.signature.guards + tuple(guard for guard in guards if guard.condition not in known)
        return replace(self, module=module, signature=replace(self.signature, guards=merged))
