"""Temporary filters on the package's logger."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def filter_logs(log_filter: Callable[[logging.LogRecord], bool]) -> Iterator[None]:
    """Apply `log_filter` within the context. It can modify a record, or return `False` to drop it."""
    logger = logging.getLogger("pseudodiff")
    logger.addFilter(log_filter)
    try:
        yield
    finally:
        logger.removeFilter(log_filter)
