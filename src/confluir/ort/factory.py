"""The plug-in's entry point: it offers the provider for the CPU, and makes one for each session."""

import atexit
import ctypes
import os
from functools import cache

import confluir
from confluir.ort import provider
from confluir.ort.callbacks import calling, keep, reporting, returning
from confluir.ort.capi import Api, structure, words
from confluir.ort.library import forwarding_library
from confluir.ort.options import NAME
from confluir.runtime.files import memory_file

_CPU = 0  # OrtHardwareDeviceType
# The members of an `OrtEpFactory`. None may be null, even where the answer is "no".
_MEMBERS = (
    "GetName",
    "GetVendor",
    "GetSupportedDevices",
    "CreateEp",
    "ReleaseEp",
    "GetVendorId",
    "GetVersion",
    "ValidateCompiledModelCompatibilityInfo",
    "CreateAllocator",
    "ReleaseAllocator",
    "CreateDataTransfer",
    "IsStreamAware",
    "CreateSyncStreamForDevice",
)


@cache
def library_path() -> str:
    """The library lives in memory, so it needs no folder that is writable and executable, and leaves nothing behind."""
    descriptor = memory_file("confluir-provider")
    exports = {"CreateEpFactories": calling(_create_factories, 6), "ReleaseEpFactory": returning(0)}
    os.write(descriptor, forwarding_library(exports))
    return f"/proc/self/fd/{descriptor}"


def _create_factories(name: int, base: int, logger: int, factories: int, most: int, count: int) -> None:
    words(factories, 1)[0], words(count, 1)[0] = _factory(base), 1


@cache
def _factory(base: int) -> int:
    api = Api(base)
    callbacks = provider.Callbacks(api)

    def supported_devices(factory: int, devices: int, count: int, chosen: int, most: int, chosen_count: int) -> None:
        cpus = [
            device
            for device in words(devices, count)
            if ctypes.c_int(api.HardwareDevice_Type(device) or 0).value == _CPU
        ]
        words(chosen, 1)[0], words(chosen_count, 1)[0] = api.get(api.CreateEpDevice, factory, cpus[0], None, None), 1

    def create(factory: int, devices: int, metadata: int, count: int, options: int, logger: int, result: int) -> None:
        words(result, 1)[0] = provider.create(api, callbacks, api.settings(options), logger)

    nothing = returning(0)
    members = dict.fromkeys(_MEMBERS, nothing) | {
        "GetName": returning(NAME),
        "GetVendor": returning("Confluir"),
        "GetVersion": returning(confluir.__version__),
        "GetSupportedDevices": reporting(api, supported_devices, 6),
        "CreateEp": reporting(api, create, 7),
        "ReleaseEp": calling(lambda factory, handle: provider.release(handle), 2),
    }
    factory = keep(structure(members))
    # A session may be destroyed while, or after, the interpreter is taken down.
    atexit.register(factory.__setitem__, 1 + _MEMBERS.index("ReleaseEp"), nothing)
    return ctypes.addressof(factory)
