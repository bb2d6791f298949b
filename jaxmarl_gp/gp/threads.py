"""Keeping BLAS on one thread, where its spinning workers would cost far more than they save."""

import contextlib
import functools
import threading
from collections.abc import Iterator

import threadpoolctl

_lock, _limit = threading.Lock(), contextlib.ExitStack()
_holders: list[None] = []


@contextlib.contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit the process to one BLAS thread until the last overlapping context exits."""
    with _lock:
        if not _holders:
            _limit.enter_context(_get_controller().limit(limits=1, user_api="blas"))
        _holders.append(None)
    try:
        yield
    finally:
        with _lock:
            _holders.pop()
            if not _holders:
                _limit.close()


@functools.cache
def _get_controller() -> threadpoolctl.ThreadpoolController:
    import scipy.linalg  # noqa: F401  # JAX calls SciPy's LAPACK, which must be loaded to be limited

    return threadpoolctl.ThreadpoolController()
