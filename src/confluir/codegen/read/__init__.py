"""From a function in linalg on tensors to the graph."""
