"""Records eager code op by op, without running it. `frontend="lazy"` and `confluir.lazy.tracing` both build on it."""
