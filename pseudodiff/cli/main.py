"""The `pseudodiff` command. Subcommands are imported on demand, so that `--help` loads no numerical library."""

import argparse
import atexit
import gc
import shlex
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from pseudodiff._errors import InputError
from pseudodiff.cli.arguments import attach_label_values, build_parser
from pseudodiff.cli.messages import translate_log_messages, translate_parameter_names

EXIT_SUCCESS = 0
EXIT_SYSTEM_ERROR = 1
EXIT_INVALID_INPUT = 2
EXIT_INTERRUPTED = 130
GC_THRESHOLD = 200_000
# torch reports a failed allocation as a RuntimeError with one of these texts, depending on the device and platform.
OUT_OF_MEMORY_MARKERS = ("out of memory", "not enough memory", "can't allocate memory", "bad_alloc", "alloc_failed")
OUT_OF_MEMORY_MESSAGE = "Out of memory. Request more memory, or use fewer cells or samples."


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand. Return the exit status: 2 for invalid input, 1 for a system error, 130 if interrupted."""
    tokens = sys.argv[1:] if argv is None else argv
    arguments = build_parser().parse_args(attach_label_values(tokens))
    arguments.command_line = shlex.join(["pseudodiff", *tokens])
    # A standalone process can skip garbage collection of the many objects that torch's import creates. Training cannot:
    # it loads Triton, which would report the uncollected objects as leaks.
    if argv is None and arguments.command != "train":
        gc.set_threshold(GC_THRESHOLD)
        atexit.register(gc.freeze)
    # A job scheduler's SIGTERM is handled as an interrupt, so that temporary files are removed.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return _run_subcommand(arguments)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _run_subcommand(arguments: argparse.Namespace) -> int:
    """Run the subcommand and return the exit status. An expected error is printed as one line, with no traceback."""
    option_names = set(vars(arguments))
    try:
        with translate_log_messages(option_names):
            import_module(f"pseudodiff.cli.{arguments.command}").main(arguments)
    except InputError as error:
        _print_error(translate_parameter_names(str(error), error.parameters, option_names))
        return EXIT_INVALID_INPUT
    except (OSError, ImportError) as error:
        _print_error(str(error))
        return EXIT_SYSTEM_ERROR
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        _print_error(OUT_OF_MEMORY_MESSAGE)
        return EXIT_SYSTEM_ERROR
    except KeyboardInterrupt:
        print("pseudodiff: interrupted", file=sys.stderr)
        return EXIT_INTERRUPTED
    return EXIT_SUCCESS


def _is_out_of_memory(error: MemoryError | RuntimeError) -> bool:
    return isinstance(error, MemoryError) or any(marker in str(error).lower() for marker in OUT_OF_MEMORY_MARKERS)


def _print_error(message: str) -> None:
    """Print `message` on one line of standard error."""
    print("pseudodiff: error:", *message.split(), file=sys.stderr)
