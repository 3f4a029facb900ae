"""Wall time and peak memory of calls and commands, with a timeout that also interrupts compiled code."""

import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple, Self

import psutil

POLL_INTERVAL_SECONDS = 0.02
OUTPUT_NAMES = {"--csv": "out.csv", "-o": "out.h5ad", "--report": "out.html", "--tables": "tables"}


class ResourceUsage(NamedTuple):
    seconds: float
    peak_gigabytes: float  # resident set size


def measure_seconds(function: Callable, *args: object) -> float:
    start_time = time.perf_counter()
    function(*args)
    return time.perf_counter() - start_time


def format_duration(seconds: float, timeout: float) -> str:
    """Format `seconds` for a table. Infinity denotes a call that exceeded `timeout`."""
    return f"more than {timeout:g}" if math.isinf(seconds) else f"{seconds:.2f}"


def measure_command(input_path: Path, *options: str, output_option: str = "--csv") -> ResourceUsage:
    """Measure a `pseudodiff run` process that writes the output of `output_option` to a temporary directory."""
    with tempfile.TemporaryDirectory() as output_directory:
        output_path = Path(output_directory) / OUTPUT_NAMES[output_option]
        command = [sys.executable, "-m", "pseudodiff", "run", input_path, *options, output_option, output_path]
        peak_bytes = 0
        start_time = time.perf_counter()
        process = psutil.Popen(command, stdout=subprocess.DEVNULL)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(POLL_INTERVAL_SECONDS)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        return ResourceUsage(time.perf_counter() - start_time, peak_bytes / 1e9)


def _set_stdout_to_stderr() -> None:
    sys.stdout = sys.stderr  # standard output is reserved for the tables


class Worker:
    """A subprocess that keeps its state between calls, and is killed when a call exceeds its timeout."""

    def __init__(self) -> None:
        self.executor: ProcessPoolExecutor | None = None

    def call(self, function: Callable, *args: object, timeout: float | None = None) -> float:
        """Return `function(*args)`, or infinity after `timeout` seconds."""
        if self.executor is None:
            self.executor = ProcessPoolExecutor(1, get_context("spawn"), _set_stdout_to_stderr)
            self.process = psutil.Process(self.executor.submit(os.getpid).result())
        try:
            return self.executor.submit(function, *args).result(timeout)
        except TimeoutError:
            self.stop()
            return math.inf

    def stop(self) -> None:
        if self.executor is None:
            return
        with suppress(psutil.NoSuchProcess):
            for process in (*self.process.children(recursive=True), self.process):
                process.kill()
        self.executor.shutdown()
        self.executor = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.stop()
