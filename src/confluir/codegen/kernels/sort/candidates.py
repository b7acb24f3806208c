"""Sorts keys, with the places that they came from, in a task's scratch memory. Both ways are stable."""

import operator
from collections.abc import Callable
from functools import partial

from confluir.codegen.kernels.sort.kernel import COUNTERS, DIGIT_BITS
from confluir.codegen.llvm.builder import WORD, Pointer, Value
from confluir.dtypes import DType
from confluir.formula import Size, interval

_MOST_COUNTED = 160  # up to here comparing all pairs, a vector at a time, beats the passes of a radix sort
_MOVED_AT_ONCE = 4
_NARROW_DIGIT_BITS, _LEAST_FOR_WIDE_DIGITS = 8, 4096  # a shorter row would spend its time on the counters


class Candidates:
    """There are two planes of them, 0 and 1. Sorting moves them from one to the other, once or more."""

    def __init__(self, scratch: Pointer, dtype: DType, room: Value, width: int) -> None:
        self._code, self._dtype, self._room, self._width = scratch.code, dtype, room, width
        self._counters = scratch.of(WORD)
        self._places = self._counters + COUNTERS
        self._keys = (self._places + room * 2).of(dtype)
        self.spare = self._counters.of(dtype)  # free between two sorts

    def keys(self, plane: Value) -> Pointer:
        return self._keys + plane * self._room

    def places(self, plane: Value) -> Pointer:
        return self._places + plane * self._room

    def sort(self, plane: Value, count: Value, most: Size) -> Value:
        """Returns the plane that they end up in. `count` is never more than `most`."""
        if interval(most)[1] <= _MOST_COUNTED:
            return self._by_counting(plane, count)
        ways = (lambda: [self._by_counting(plane, count)]), (lambda: [self._by_digits(plane, count)])
        return self._code.branch(count <= _MOST_COUNTED, *ways, [(WORD, 0)])[0]

    def _by_counting(self, plane: Value, count: Value) -> Value:
        """A key's rank is the number of those that come before it."""
        code, width, keys, ranks = self._code, self._width, self.keys(plane), self.spare
        lanes = code.constant(tuple(range(width)), self._dtype, width)

        def rank_vector(start: Value) -> None:
            own, end = (keys + start).load(width), (start + width).minimum(count)

            def tally(first: Value, last: Value, rank: Value, is_ahead: Callable[[Value, Value], Value]) -> Value:
                def add(position: Value, so_far: Value) -> list[Value]:
                    return [so_far - is_ahead((keys + position).load(), position).convert("extsi", self._dtype)]

                return code.loop(first, last, 1, add, [rank])[0]

            def is_ahead_within(other: Value, position: Value) -> Value:
                return (other < own) | ((other == own) & (self._as_key(position - start) < lanes))

            rank = tally(code.word(0), start, own.like(0), lambda other, _: other <= own)
            rank = tally(start, end, rank, is_ahead_within)
            (ranks + start).store(tally(end, count, rank, lambda other, _: other < own))

        code.loop(0, count, width, rank_vector)
        return self._move(plane, count, lambda position, _: self._as_word((ranks + position).load()))

    def _by_digits(self, plane: Value, count: Value) -> Value:
        """Of each key's distance from the least, from the lowest digit up. Bits that all have in common are skipped."""
        code = self._code
        least = self._fold(plane, count, lambda key: key, Value.minimum)
        used = self._as_unsigned(self._fold(plane, count, lambda key: key - least, operator.or_))
        span = (WORD.bits - used.apply("math.ctlz") - used.apply("math.cttz")).maximum(1)
        most_bits = (count < _LEAST_FOR_WIDE_DIGITS).select(code.word(_NARROW_DIGIT_BITS), DIGIT_BITS)
        passes = (span + most_bits - 1) / most_bits
        buckets = code.word(1) << ((span + passes - 1) / passes)

        def next_digit(current: Value, left: Value) -> list[Value]:
            shift = left.apply("math.cttz")

            def digit_of(key: Value) -> Value:
                return self._as_unsigned(key - least).apply("arith.shrui", shift) & (buckets - 1)

            left &= ~((buckets - 1) << shift)
            return [left != 0, self._by_digit(current, count, buckets, digit_of), left]

        def all_digits() -> list[Value]:
            return code.repeat(next_digit, [plane, used])[:1]

        return code.branch(used != 0, all_digits, lambda: [plane], [(WORD, 0)])[0]

    def _fold(
        self, plane: Value, count: Value, term: Callable[[Value], Value], combine: Callable[[Value, Value], Value]
    ) -> Value:
        """Some keys count twice, since the last vector overlaps the one before it."""
        keys, width = self.keys(plane), self._width
        last = term((keys + (count - width)).load(width))
        (lanes,) = self._code.loop(
            0, count - width, width, lambda at, so_far: [combine(so_far, term((keys + at).load(width)))], [last]
        )
        return lanes.fold(combine)

    def _by_digit(self, plane: Value, count: Value, buckets: Value, digit_of: Callable[[Value], Value]) -> Value:
        code, keys = self._code, self.keys(plane)

        def take_ticket(key: Value) -> Value:
            counter = self._counters + digit_of(key)
            counter.store((ticket := counter.load()) + 1)
            return ticket

        def count_key(position: Value) -> None:
            take_ticket((keys + position).load())

        def start_bucket(digit: Value, start: Value) -> list[Value]:
            size = (self._counters + digit).load()
            (self._counters + digit).store(start)
            return [start + size]

        code.loop(0, buckets, self._width, lambda at: (self._counters + at).store(code.constant(0, WORD, self._width)))
        code.loop(0, count, 1, count_key)
        code.loop(0, buckets, 1, start_bucket, [code.word(0)])
        return self._move(plane, count, lambda _, key: take_ticket(key))

    def _move(self, plane: Value, count: Value, target_of: Callable[[Value, Value], Value]) -> Value:
        """To the other plane, which it returns. `target_of` takes a position and the key there."""
        other = plane ^ 1
        keys, places, new_keys, new_places = self.keys(plane), self.places(plane), self.keys(other), self.places(other)

        def move(step: int, first: Value) -> None:
            # Targets come first: a counter's load would otherwise wait for the address of each store before it.
            positions = [first + offset for offset in range(step)]
            moved = [(keys + position).load() for position in positions]
            for position, key, target in zip(positions, moved, list(map(target_of, positions, moved)), strict=True):
                (new_keys + target).store(key)
                (new_places + target).store((places + position).load())

        whole = count & -_MOVED_AT_ONCE
        self._code.loop(0, whole, _MOVED_AT_ONCE, partial(move, _MOVED_AT_ONCE))
        self._code.loop(whole, count, 1, partial(move, 1))
        return other

    def _as_word(self, value: Value) -> Value:
        return value if value.dtype is WORD else value.convert("extsi", WORD)

    def _as_unsigned(self, value: Value) -> Value:
        return value if value.dtype is WORD else value.convert("extui", WORD)

    def _as_key(self, value: Value) -> Value:
        return value if self._dtype is WORD else value.convert("trunci", self._dtype)
