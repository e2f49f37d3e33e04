"""What runtime/pool.ll would do with a loop whose tasks' times are known."""

import heapq
import math
from collections import defaultdict

from tilewright.runtime.pool import BRANCHES, FINEST, PIECES

# The pool's own time goes in moving cache lines between cores. A worker starts after two moves, of
# the board to the caller and back. Its first claim is a third, and its report takes two more.
_MOVES_TO_START, _MOVES_IN_A_LOOP = 2, 5


def call_seconds(call, threads, loop_cost):
    """`loop_cost` is the time that it takes to start and end a loop on two threads."""
    move = loop_cost / _MOVES_IN_A_LOOP
    return call.serial_seconds + sum(_loop_seconds(loop, threads, move) for loop in call.loops)


def _loop_seconds(loop, threads, move):
    team = min(threads, loop.count)
    return _Team(loop, team, move).seconds() if team > 1 else loop.seconds[-1]


class _Team:
    """Each thread is a generator of the times that its actions take."""

    def __init__(self, loop, size, move):
        self._loop, self._size, self._move = loop, size, move
        self._next = [self._boundary(share) for share in range(size)]
        self._claimers = [None] * size  # the last of each share
        self._tallies, self._free_at = defaultdict(int), defaultdict(float)
        self._now = self._end = 0.0

    def seconds(self):
        threads = [self._thread(rank) for rank in range(self._size)]
        queue = [(_MOVES_TO_START * self._move * (rank > 0), rank) for rank in range(self._size)]
        while queue:
            self._now, rank = heapq.heappop(queue)
            if (seconds := next(threads[rank], None)) is not None:
                heapq.heappush(queue, (self._now + seconds, rank))
        return self._end + self._move

    def _boundary(self, share):
        return min(share, self._size) * self._loop.count // self._size

    def _thread(self, rank):
        origin, distance = rank, 0
        while distance < self._size:
            share = (origin + distance) % self._size
            if count := (yield from self._take(share, rank)):
                yield from self._report(share, count)
                origin, distance = share, 1
            else:
                distance += max(distance, 1) if rank else 1

    def _take(self, share, rank):
        count, end = 0, self._boundary(share + 1)
        least = (end - self._boundary(share)) // FINEST
        if share != rank:
            yield self._move
        while (begin := self._next[share]) < end:
            piece = min(max(math.ceil((end - begin) / PIECES), least), end - begin)
            claim = self._move * (self._claimers[share] != rank)
            self._next[share], self._claimers[share] = begin + piece, rank
            count += piece
            yield claim + self._loop.seconds_between(begin, begin + piece)
        return count

    def _report(self, share, count):
        span = BRANCHES
        while span < self._size:
            first = share - share % span
            if first + span // BRANCHES < self._size:
                total = self._boundary(first + span) - self._boundary(first)
                is_last = self._tallies[first, span] + count == total
                yield self._add((first, span), count)
                if not is_last:
                    return
                count = total
            span *= BRANCHES
        yield self._add("all", count)
        self._end = self._now

    def _add(self, tally, count):
        """Threads that add to one tally take turns."""
        self._tallies[tally] += count
        self._free_at[tally] = max(self._free_at[tally], self._now) + self._move
        return self._free_at[tally] - self._now
