"""Which cases a run takes."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import combinations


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
    """A pattern is for the whole id, or for any run of its parts."""
    parts = case_id.split("/")
    runs = ["/".join(parts[start:end]) for start, end in combinations(range(len(parts) + 1), 2)]
    return any(text == pattern or fnmatchcase(text, pattern) for pattern in patterns for text in runs)
