"""Progress bars for interactive sessions and for log files."""

import sys
from typing import Any

from tqdm.auto import tqdm

DISPLAY_DELAY_SECONDS = 2
INTERACTIVE_UPDATE_SECONDS = 1
LOG_UPDATE_SECONDS = 60


def is_interactive() -> bool:
    """Return whether standard error is a terminal or a notebook."""
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())


def create_progress_bar(*arguments: Any, **options: Any) -> tqdm:
    """Create a transient progress bar that appears after a delay, and only in an interactive session."""
    defaults = {"delay": DISPLAY_DELAY_SECONDS, "leave": False, "disable": not is_interactive()}
    return tqdm(*arguments, **(defaults | options))


def create_persistent_progress_bar(**options: Any) -> tqdm:
    """Create a progress bar for a task of minutes or hours. It also appears in log files, with fewer updates."""
    update_seconds = INTERACTIVE_UPDATE_SECONDS if is_interactive() else LOG_UPDATE_SECONDS
    return tqdm(mininterval=update_seconds, maxinterval=10 * update_seconds, **options)
