"""The provider's options, which ONNX Runtime hands on as strings."""

from collections.abc import Mapping
from typing import Any

from confluir.codegen.target import target_named
from confluir.errors import InputError
from confluir.offload.discovery import find_provider
from confluir.runtime.host import thread_count

NAME = "ConfluirExecutionProvider"
_PREFIX = f"ep.{NAME.lower()}."
_KNOWN = ("threads", "target", "offload")

objects: dict[str, Any] = {}  # values that have no spelling, by the token that travels in their place


def compile_options(settings: Mapping[str, str]) -> dict[str, Any]:
    """The arguments for `confluir.compile`, from a session's settings."""
    given = {key.removeprefix(_PREFIX): value for key, value in settings.items() if key.startswith(_PREFIX)}
    for key in given:
        if key not in _KNOWN:
            raise InputError(f"unknown provider option {key!r}; these are known: {', '.join(_KNOWN)}")
    options = {key: objects.get(value, value) for key, value in given.items() if value != "None"}
    if str(options.get("threads")).isdecimal():
        options["threads"] = int(options["threads"])
    # A bad value has to fail now. Later it would only be a reason to leave every node to ONNX Runtime.
    thread_count(options.get("threads"))
    target_named(options.get("target"))
    if "offload" in options:
        options["offload"] = find_provider(options["offload"])
    return options
