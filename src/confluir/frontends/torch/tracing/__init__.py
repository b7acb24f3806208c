"""From a source to a functional graph of aten ops."""
