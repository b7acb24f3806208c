"""What TOSA alone needs: ops that it lacks, and operands of the types that its specification allows."""

from confluir.lowering.for_export.tosa import arithmetic, casts, elementwise, indexing, layers, sorting

RULES = {**arithmetic.RULES, **casts.RULES, **elementwise.RULES, **indexing.RULES, **layers.RULES, **sorting.RULES}
