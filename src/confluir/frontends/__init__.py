"""From each kind of source to a module, its signature and its weights."""
