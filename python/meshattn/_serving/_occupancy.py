"""The host's record of a KV cache: each request's length, and its pages.

The shapes of a call tell how far each request can grow, so it refuses an overflow and hands
out pages before anything runs, and a step never waits to read a length back from a device.

Requests may hold the same page, and the table itself is the count of its holders. No page that a
call writes has two: a writer gets a copy first.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from meshattn._ir._arguments import Array
from meshattn._native import Error
from meshattn._runtime._device import DeviceArray, ShapeDtype
from meshattn._serving._cache_layout import TOKENS, Layout
from meshattn._trace._variable import Note, Variable

NO_PAGE = -1


class CacheFullError(Error, ValueError):
    """New tokens do not fit a `KVCache`."""

    __module__ = "meshattn"


def latest_append(notes: Sequence[Note]) -> Note | None:
    return next((note for note in reversed(notes) if note.tokens != 0), None)


class Occupancy:
    """It keeps the variables `lengths` and `pages`. Its own arrays are replaced, never written."""

    def __init__(self, layout: Layout, variables: Mapping[str, Variable]) -> None:
        self._layout, self._max_length, self._paging = layout, layout.shape[TOKENS], layout.paging
        lengths, pages = variables["lengths"], variables.get("pages")
        self._stored = {n: x for n, x in variables.items() if x not in (lengths, pages)}
        self._lengths_variable, self._pages_variable = lengths, pages
        self.lengths: Array = lengths.value
        self._pages: Array = np.empty(0) if pages is None else pages.value
        # How many pages each request has in the table. It may not need them all.
        self._reserved: Array = np.zeros_like(self.lengths)
        # From which token on each request's pages are sure to be in no other's row of the table.
        self._private: Array = np.zeros_like(self.lengths)
        # The tokens that the latest append was given, and how many each request did not keep.
        self._latest: tuple[int, Array] = 0, np.zeros_like(self.lengths)
        # For `undo`: what there was before the call, with the tokens if it writes over them.
        self._before = self._record()
        self._spared: list[tuple[Variable, Any]] = []
        # The lengths after the call, if it has no counts to compute.
        self._foreseen: Array | None = None

    @property
    def free_pages(self) -> int | None:
        if self._paging is None:
            return None
        _, pools, pool_rows, pool_pages = self._paging
        if not self._private.any():
            return pools * pool_pages - int(self._pages_for(self.lengths).sum())
        rows, columns = np.nonzero(self._holds(self.lengths))
        held = np.unique(rows // pool_rows * pool_pages + self._pages[rows, columns])
        return pools * pool_pages - len(held)

    def truncate(self, lengths: Array) -> None:
        """Pages past a length stay in the table, but count as free."""
        tokens, unkept = self._latest
        self._latest = tokens, np.where(lengths < self.lengths, 0, unkept)
        self.lengths = self._lengths_variable.value = lengths.astype(np.int32)

    def fork(self, source: int, target: int) -> None:
        length = int(self.lengths[source])
        emptied = _with(self.lengths, target, 0)
        lengths = _with(self.lengths, target, length)
        if (paging := self._paging) is None:
            copies = [((0, source), (0, target))]
        elif (pool := source // paging.pool_rows) == (other := target // paging.pool_rows):
            copies, count = [], self._pages_for(self.lengths)[source]
            row = np.where(self._holds(self.lengths)[source], self._pages[source], NO_PAGE)
            self._set_pages(_with(self._pages, target, row))
            self._reserved = _with(self._reserved, target, count)
            end = count * paging.page_tokens
            self._private = _with(self._private, target, end)
            self._private[source] = max(self._private[source], end)
        else:
            self._allot(emptied, emptied, lengths)
            count = self._pages_for(lengths)[target]
            pairs = self._pages[[source, target], :count].T.tolist()
            copies = [((pool, old), (other, new)) for old, new in pairs]
        # If it is interrupted, the target must not be left with the tokens of two requests.
        self.truncate(emptied)
        for old, new in copies if length else ():
            self._copy(old, new, paging.page_tokens if paging else length)
        self.truncate(lengths)
        self._latest[1][target] = self._latest[1][source]

    def begin(self, notes: Sequence[Note]) -> None:
        self._before = self._record()
        after, peak = self._replay(notes)
        self._foreseen = None if any(note.value is None for note in notes) else after
        restarts = [note.restarts for note in notes]
        restarts = restarts if any(restarts) and self.lengths.any() else [False]
        if any(restarts) and not restarts[0]:
            self._spared = [(x, np.asarray(x.value)) for x in self._stored.values()]
        held = self.lengths * 0 if restarts[0] else self.lengths
        self._allot(held, held * 0 if any(restarts) else held, peak)
        if restarts[0]:
            # Nothing reads the old tokens, so they need no copy: the call gets new memory.
            self._spared = [(x, x.value) for x in self._stored.values()]
            for x in self._stored.values():
                x.value = ShapeDtype(x.value.shape, x.value.dtype)

    def finish(self, notes: Sequence[Note]) -> None:
        after = self._replay(notes)[0] if self._foreseen is None else self._foreseen
        self.lengths = after.astype(np.int32)
        if latest := latest_append(notes):
            unkept = np.empty_like(self.lengths)
            unkept[:] = latest.tokens - latest.value.astype(np.int32)
            self._latest = latest.tokens, unkept

    def answer(self, what: int) -> Array:
        """Of so many queries, how many lie past each request's end."""
        tokens, unkept = self._latest
        return unkept if what == tokens else np.zeros_like(unkept)

    def commit(self) -> None:
        self._spared = []

    def undo(self) -> None:
        """Slots past a length are never read, so the old lengths bring back the old cache."""
        pages, self._reserved, self._private, lengths, self._latest = self._before
        self._set_pages(pages)
        self.lengths = self._lengths_variable.value = lengths
        for variable, value in self._spared:
            variable.value = value
        self._spared = []

    def _record(self) -> tuple[Array, Array, Array, Array, tuple[int, Array]]:
        return self._pages, self._reserved, self._private, self.lengths, self._latest

    def _replay(self, notes: Sequence[Note]) -> tuple[Array, Array]:
        """The lengths after the appends, and the most on the way. Unknown counts are the most."""
        least = most = self.lengths.astype(np.int64)
        peak = None
        for tokens, restarts, counts in notes:
            if restarts:
                least = most = np.zeros_like(most)
            if restarts and counts is None and tokens > self._max_length:
                raise CacheFullError(
                    f"a prefill of {tokens} tokens may pass the cache's max_length of"
                    f" {self._max_length}; pass its lengths as an argument of the jitted function"
                )
            if counts is not None:
                for count in (n for n in counts.ravel().tolist() if not 0 <= n <= tokens):
                    raise ValueError(
                        f"lengths must lie within [0, {tokens}], the number of new tokens, but"
                        f" holds {count}"
                    )
                held, least = least, least + counts
                if least[request := least.argmax()] > self._max_length:
                    raise CacheFullError(
                        f"request {request} holds {held[request]} tokens, so"
                        f" {least[request] - held[request]} more would pass the cache's max_length"
                        f" of {self._max_length}"
                    )
            most = np.minimum(most + (tokens if counts is None else counts), self._max_length)
            peak = most if peak is None else np.maximum(peak, most)
        return most, most if peak is None else peak

    def _pages_for(self, lengths: Array) -> Array:
        assert self._paging
        return -(-lengths // self._paging.page_tokens)

    def _holds(self, lengths: Array) -> Array:
        """Which entries of the table have a token."""
        return np.arange(self._pages.shape[1]) < self._pages_for(lengths)[:, None]

    def _allot(self, held: Array, first: Array, end: Array) -> None:
        """Sees that each request has pages of its own from token `first` up to `end`, and keeps
        `held` tokens, or raises and changes nothing.

        A new table costs its whole size, so it also shares out the spare pages, to last longer.
        """
        if self._paging is None:
            return
        page_tokens, pools, pool_rows, pool_pages = self._paging
        counts, writes = self._pages_for(end), end > first
        if (counts <= self._reserved).all() and not (writes & (first < self._private)).any():
            return
        holds, columns = self._holds(held), np.arange(self._pages.shape[1])
        written = holds & writes[:, None] & (columns >= first[:, None] // page_tokens)
        pages, private = np.where(holds, self._pages, NO_PAGE), np.zeros_like(self._private)
        copies = []
        for pool in range(pools):
            rows = slice(pool * pool_rows, (pool + 1) * pool_rows)
            own, leavers = pages[rows], []
            holders = np.bincount(own[holds[rows]], minlength=pool_pages)
            shared = np.argwhere(written[rows] & (holders[own] > 1))
            # If all its holders write a page, the longest keeps it, so no token of theirs is lost.
            for row, column in shared[np.argsort(held[rows][shared[:, 0]])]:
                if holders[page := own[row, column]] > 1:
                    holders[page] -= 1
                    own[row, column] = NO_PAGE
                    leavers.append((page, row, column))
            is_shared = (own != NO_PAGE) & (holders[own] > 1)
            private[rows] = (is_shared * (columns + 1)).max(1, initial=0) * page_tokens
            free = np.flatnonzero(holders == 0)
            spare = len(free) - (counts[rows].sum() - np.count_nonzero(own != NO_PAGE))
            if spare < 0:
                raise CacheFullError(
                    f"requests {rows.start} to {min(rows.stop, len(pages)) - 1} need"
                    f" {pool_pages - spare} pages of {page_tokens} tokens, but their pool has"
                    f" {pool_pages}; reset one, or give the cache more pool_pages"
                )
            counts[rows] += spare // max(len(own), 1)
            missing = (columns < counts[rows, None]) & (own == NO_PAGE)
            own[missing] = free[: missing.sum()]
            copies += [((pool, page), (pool, own[row, column])) for page, row, column in leavers]
        for old, new in copies:
            self._copy(old, new, page_tokens)
        self._reserved, self._private = counts, private
        self._set_pages(pages)

    def _copy(self, source: tuple[int, int], target: tuple[int, int], tokens: int) -> None:
        """The first tokens of a pool's page, or if it is not paged, of a request."""
        layout = self._layout
        for name, variable in self._stored.items():
            value = variable.value
            sizes = 1, tokens, layout.stored_heads, layout.features(name)
            extents = layout.arranged(layout.layers, 1, sizes, name)
            old, new = (
                layout.arranged(0, pool, (page, 0, 0, 0), name) for pool, page in (source, target)
            )
            if isinstance(value, DeviceArray) and not value._session.retired:
                value._copy_within(old, new, extents)
            else:
                # A call that failed has left it on the host, or on devices that take no more work.
                variable.value = value = np.asarray(value)
                value[_box(new, extents)] = value[_box(old, extents)]

    def _set_pages(self, pages: Array) -> None:
        if self._pages_variable is not None:
            self._pages = self._pages_variable.value = pages


def _with(array: Array, row: int, value: Any) -> Array:
    changed = array.copy()
    changed[row] = value
    return changed


def _box(corner: Sequence[int], extents: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(n, n + extent) for n, extent in zip(corner, extents, strict=True))
