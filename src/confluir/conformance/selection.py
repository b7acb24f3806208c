"""Which cases a run takes."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase


@dataclass(frozen=True)
class Selection:
    ids: Sequence[str] = ()
    patterns: Sequence[str] = ()
    exclusions: Sequence[str] = ()
    shard: tuple[int, int] = (1, 1)

    def wants(self, case_id: str) -> bool:
        if self.ids and case_id not in self.ids:
            return False
        return (not self.patterns or _matches(case_id, self.patterns)) and not _matches(case_id, self.exclusions)

    def is_in_shard(self, case_id: str) -> bool:
        """By the id alone, so that machines agree even if one lacks a suite."""
        number, count = self.shard
        return zlib.crc32(case_id.encode()) % count == number - 1


def _matches(case_id: str, patterns: Sequence[str]) -> bool:
    """A pattern is for the whole id, or for one of its parts."""
    return any(fnmatchcase(text, pattern) for pattern in patterns for text in (case_id, *case_id.split("/")))
