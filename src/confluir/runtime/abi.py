"""The contract between the runtime and generated code.

An entry point takes one pointer, to a context of 64-bit words: the slots below, then the value of each dynamic size
(in the order of `Signature.symbols`), then the address of each argument and each result. All tensors that cross this
boundary are dense and row-major, and a bool takes one byte.

A program with sizes that depend on data has a further entry point after each. Those sizes follow the others in the
context, and the address of each entry point's arena follows the results.

Saved files hold code that was compiled against this contract, so a change to it needs a new version of their format.
"""

from dataclasses import dataclass
from enum import IntEnum

from confluir.formula import Size, Symbol
from confluir.runtime.offload_abi import Site
from confluir.runtime.signature import Guard, Spec

CACHE_LINE = 64
MAX_THREADS = 256


class Slot(IntEnum):
    STATUS = 0  # zero, or one more than the number of the failed check
    OFFENDER = 1  # the value that failed it
    LIMIT = 2  # and the bound that it broke
    FAILURES = 3  # counts them, so that only the first is recorded
    FUNCTIONS = 4  # the table of every function in `Binary.functions`
    FORK_JOIN = 5  # has the signature of GOMP_parallel
    FORK_JOIN_DATA = 6  # its last argument
    THREADS = 7
    TEAM = 8  # memory through which the threads of this call talk
    SCRATCH = 9  # `scratch_bytes` for each thread
    ARENA = 10
    PREPARED = 11
    MEASURED = 12  # the size that an entry point ended by measuring
    SCRIPTS = 13  # one for each of `Binary.sites`
    PROVIDER_MEMORY = 14
    VALUES = 15


class Support(IntEnum):
    """The functions at the head of every function table."""

    START = 0
    LAUNCH = 1
    POOL_FORK_JOIN = 2
    POOL_WORKER = 3

    @property
    def symbol(self) -> str:
        return f"confluir_{self.name.lower()}"


TEAM_HEADER_BYTES = 3 * CACHE_LINE  # a line for each thread follows
POOL_SEMAPHORE_OFFSET = CACHE_LINE
POOL_BYTES = 2 * CACHE_LINE


@dataclass(frozen=True)
class Check:
    """A condition that generated code tests on data."""

    message: str
    location: str
    inputs: tuple[int, ...]  # the arguments that the tested value comes from
    reports_values: bool  # whether OFFENDER and LIMIT are set


@dataclass(frozen=True)
class Entry:
    """A function that runs a sequence of kernels, and the memory that it needs."""

    symbol: str
    arena_bytes: Size
    scratch_bytes: Size
    parallel: bool


@dataclass(frozen=True)
class Stage:
    """What follows once a size that depends on data has been measured."""

    size: Symbol
    location: str
    guards: tuple[Guard, ...]
    entry: Entry


@dataclass(frozen=True)
class KernelInfo:
    kind: str
    shape: str
    location: str


@dataclass(frozen=True)
class Binary:
    """All that the code generator hands to the runtime."""

    objects: tuple[bytes, ...]
    functions: tuple[str, ...]
    features: frozenset[str]
    prepare: Entry  # reads the weights and fills the prepared block
    run: Entry
    prepared_bytes: int
    results: tuple[Spec, ...]
    checks: tuple[Check, ...]
    kernels: tuple[KernelInfo, ...]
    stages: tuple[Stage, ...] = ()
    in_place: tuple[int, ...] = ()  # the results that are written over the arguments that they update
    sites: tuple[Site, ...] = ()
    device_bytes: Size = 0  # the arena in the provider's own memory
    preparer: "Binary | None" = None  # where the CPU that compiles cannot run `prepare`: the same, in its instructions
