"""`capture`, `compile` and `Program`: the stages, joined up."""
