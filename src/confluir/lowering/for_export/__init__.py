"""Rewrites primitives into the forms that upstream's lowerings to linalg, TOSA and StableHLO get right."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from confluir.lowering.for_export import element_types, indexing, pooling, stablehlo, tosa
from confluir.lowering.registry import RuleSet

Table = Mapping[str, Callable[..., Any]]

_COMMON: list[Table] = [element_types.RULES, pooling.RULES]
_TABLES: dict[str, list[Table]] = {
    "torch": _COMMON,
    "stablehlo": [*_COMMON, element_types.EXPLICIT_OPERANDS, indexing.RULES, stablehlo.RULES],
    "tosa": [*_COMMON, element_types.EXPLICIT_OPERANDS, indexing.RULES, tosa.RULES],
}


class ExportRules(RuleSet):
    """The ordinary rules, then each table in turn. As there, a rule that emits its own op passes it on."""

    def __init__(self, output_type: str, *, has_f64: bool) -> None:
        super().__init__(to_linalg=False)
        narrows = output_type == "tosa" and not has_f64
        self._tables: Sequence[Table] = [tosa.WITHOUT_F64] * narrows + _TABLES[output_type]
        self._rewriting: set[tuple[int, str]] = set()

    def __call__(self, name: str, operands: list[Any]) -> Any:
        result = super().__call__(name, operands)
        for key in ((number, name) for number in range(len(self._tables))):
            rewrite = self._tables[key[0]].get(name.removeprefix("aten."))
            if result is NotImplemented and rewrite and key not in self._rewriting:
                self._rewriting.add(key)
                try:
                    result = rewrite(*operands)
                finally:
                    self._rewriting.remove(key)
        return result
