"""Floating-point precision that is independent of the caller's torch settings."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def use_float32() -> Iterator[None]:
    """Set the default dtype to float32 and disable autocast, and restore both on exit. Also a decorator."""
    previous_dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            yield
    finally:
        torch.set_default_dtype(previous_dtype)
