"""From a functional graph of aten ops to a module of the torch dialect."""
