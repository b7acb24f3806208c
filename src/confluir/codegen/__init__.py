"""From linalg on tensors to object code: read, fuse, lay out, plan memory, emit."""
