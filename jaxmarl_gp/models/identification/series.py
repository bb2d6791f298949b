"""Logged episodes as standardized time series, and windows of them."""

from typing import NamedTuple, Self

import numpy as np


class Series(NamedTuple):
    """Concatenated episodes. Input t applies at output t."""

    outputs: np.ndarray  # (rows, p)
    inputs: np.ndarray  # (rows, m)
    spans: np.ndarray  # (s, 2) start and stop of each sequence of consecutive rows
    periodic: np.ndarray  # (q,) indices of the outputs that are unwrapped angles
    is_target: np.ndarray  # (rows,) whether to fit this output; false if it is held out

    @property
    def lengths(self) -> np.ndarray:
        return self.spans[:, 1] - self.spans[:, 0]

    def get_rows(self, lag_count: int = 1) -> np.ndarray:
        """The rows that precede a target and follow `lag_count` − 1 others of their span."""
        rows = np.concatenate([np.arange(a + lag_count - 1, b - 1) for a, b in self.spans])
        return rows[self.is_target[rows + 1]]

    def split_spans(self, max_length: int, max_rows: int, min_length: int = 2) -> Self:
        """Spans cut to at most `max_length`, and thinned to about `max_rows` with their padding."""
        parts = []
        for start, stop in self.spans[self.lengths >= min_length]:
            edges = np.linspace(start, stop, -((start - stop) // max_length) + 1).astype(int)
            parts.append(np.column_stack([edges[:-1], edges[1:]]))
        spans = np.concatenate(parts)
        count = max(1, max_rows // np.diff(spans).max())
        return self._replace(spans=spans[select_evenly(len(spans), count)])

    def get_windows(self) -> tuple[np.ndarray, np.ndarray]:
        """The row indices (t, s) of each span, padded with its last, and which (t, s) are in it."""
        rows = self.spans[:, 0] + np.arange(self.lengths.max())[:, None]
        return np.minimum(rows, self.spans[:, 1] - 1), rows < self.spans[:, 1]


def select_evenly(size: int, count: int) -> np.ndarray:
    """At most `count` evenly spaced indices below `size`."""
    return np.linspace(0, size - 1, min(size, count)).round().astype(int)
