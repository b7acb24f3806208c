"""Runs cases, or the cases of a bundle, on a backend."""

import logging
import os
import platform
import sys
import warnings
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from importlib import metadata
from pathlib import Path

from confluir.conformance.backend import Backend
from confluir.conformance.cases import Case
from confluir.conformance.isolation import Task, run_isolated
from confluir.conformance.results import Outcome, Result, Status
from confluir.conformance.stages import Stages

_PACKAGES = ("confluir", "torch", "torch-mlir", "onnx", "helion", "numpy")


@dataclass(frozen=True)
class CaseRunner:
    backend: Backend
    jobs: int = 1
    threads: int = 1
    timeout: float = 300.0

    def check(
        self, cases: Sequence[Case], bundle: Path | None = None, keep: Path | None = None
    ) -> Generator[Result, None, None]:
        def check_one(case: Case, announce: Callable[[str], None]) -> Outcome:
            self._set_up_worker()
            return Stages(self.backend, announce, bundle, keep).check(case)

        return self._results(cases, [partial(check_one, case) for case in cases])

    def replay(self, bundle: Path, listed: Sequence[Result]) -> Generator[Result, None, None]:
        """What did not compile keeps the result that it had then."""

        def replay_one(case_id: str, announce: Callable[[str], None]) -> Outcome:
            self._set_up_worker()
            return Stages(self.backend, announce).replay(bundle, case_id)

        compiled = [result for result in listed if result.status is Status.COMPILED]
        yield from (result for result in listed if result.status is not Status.COMPILED)
        yield from self._results(compiled, [partial(replay_one, result.id) for result in compiled])

    def _results(
        self, cases: Sequence[Case] | Sequence[Result], tasks: Sequence[Task]
    ) -> Generator[Result, None, None]:
        with closing(run_isolated(tasks, self.jobs, self.timeout)) as ended:
            for number, outcome, seconds in ended:
                case = cases[number]
                yield Result(case.suite, case.name, case.dtype, outcome, round(seconds, 3))

    def _set_up_worker(self) -> None:
        warnings.simplefilter("ignore")
        logging.disable(logging.ERROR)
        # Thousands of programs that are each used once would push the user's own out of the compile cache.
        os.environ.update(CONFLUIR_NUM_THREADS=str(self.threads), CONFLUIR_CACHE_SIZE="0")
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(self.threads)


def environment() -> dict[str, str]:
    found = {"date": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC", "machine": platform.machine()}
    found["python"] = platform.python_version()
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found
