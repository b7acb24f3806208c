"""From Helion's Device IR to MLIR, and the passes that take that IR on to execution."""
