"""Gives sizes that are declared equal one symbol from the start.

torch.export makes a symbol for each dimension, and reasons about each anew, though a decoder's cache has a hundred
that are the same two.
"""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch.fx.experimental.symbolic_shapes import ShapeEnv

from confluir.frontends.torch.sandbox.confinement import replaced_here


def symbols_shared(meanings: Sequence[Mapping[int, Hashable]]) -> AbstractContextManager[Any]:
    """For one export of `leaves`. `meanings` has, for each leaf and by dimension, what a size stands for, or None."""
    by_path = {
        f"L['leaves'][{position}].size()[{dim}]": meaning
        for position, dims in enumerate(meanings)
        for dim, meaning in dims.items()
    }
    usual, made = ShapeEnv.create_symbol, dict[Hashable, Any]()

    def create(environment: ShapeEnv, value: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
        if (meaning := by_path.get(source.name)) is None:
            return usual(environment, value, source, *args, **kwargs)
        if (key := (id(environment), meaning, value)) not in made:
            made[key] = usual(environment, value, source, *args, **kwargs)
        return made[key]

    return replaced_here(ShapeEnv, "create_symbol", create)
