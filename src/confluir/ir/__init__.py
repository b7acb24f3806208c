"""MLIR plumbing: contexts, types, locations, the typed op builder, pass running and dumps."""
