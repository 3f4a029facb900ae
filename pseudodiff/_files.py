"""Validation of output paths, and atomic writes."""

import os
import shutil
import signal
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from pseudodiff._errors import InputError, Parameter

PathCallback = Callable[[Path], object]

_deferred_signals: list[int] = []


def is_zarr(path: Path) -> bool:
    """Return whether `path` is a Zarr store of format 2 or 3."""
    return (path / "zarr.json").is_file() or (path / ".zgroup").is_file()


def is_rds(path: Path) -> bool:
    """Return whether `path` is named like a file from R's saveRDS. GEO appends .gz."""
    return path.name.lower().endswith((".rds", ".rds.gz"))


def check_output_path(path: Path, suffixes: Collection[str], *, force: bool) -> None:
    """Raise `InputError` if `path` cannot or must not be written. `force` allows overwriting an existing output."""
    if path.suffix.lower() not in suffixes:
        raise InputError(f"{path} must end in {' or '.join(suffixes)}.")
    directory = path.resolve().parent
    if not directory.is_dir():
        raise InputError(f"The directory of {path} does not exist.")
    if not os.access(directory, os.W_OK):
        raise InputError(f"The directory of {path} is not writable.")
    if any(map(is_zarr, (directory, *directory.parents))):
        raise InputError(f"{path} is inside a Zarr store. Choose a path outside the store.")
    if path.is_dir() and not is_zarr(path):
        raise InputError(f"{path} is a directory that is not a Zarr store, so it is never replaced.")
    if path.exists() and not force:
        overwrite = Parameter("overwrite", True)
        raise InputError(f"{path} exists. Pass {overwrite} to replace it.", parameters=[overwrite])


def create_temporary_directory(parent: Path) -> TemporaryDirectory[str]:
    """Create a hidden directory for incomplete files. It is in `parent`, so a rename to `parent` is atomic."""
    return TemporaryDirectory(prefix=".pseudodiff-", suffix=".partial", dir=parent)


def write_outputs(writers: Mapping[Path, PathCallback], *, force: bool) -> None:
    """Write atomically, and validate each path again at the end: a concurrent process may have created it."""
    write_atomically(writers, check=lambda path: check_output_path(path, [path.suffix.lower()], force=force))


def write_atomically(writers: Mapping[Path, PathCallback], *, check: PathCallback = lambda path: None) -> None:
    """Call each writer with a temporary path, and rename the files once all are written and all paths pass `check`."""
    with _defer_signals(), ExitStack() as cleanup:
        temporary_paths = {}
        for path, write in writers.items():
            temporary_directory = cleanup.enter_context(create_temporary_directory(path.resolve().parent))
            temporary_path = Path(temporary_directory, path.name)
            try:
                write(temporary_path)
                raise_if_interrupted()
                _flush_to_disk(temporary_path)
            except OSError as error:
                raise OSError(f"Could not write {path}, and changed no file: {error}") from error
            temporary_paths[path] = temporary_path
        raise_if_interrupted()
        for path in temporary_paths:
            check(path)
        for path, temporary_path in temporary_paths.items():
            _replace_path(path.resolve(), temporary_path)


def raise_if_interrupted() -> None:
    """Raise `KeyboardInterrupt` if a signal was deferred. A slow writer calls this at each safe cancellation point."""
    if _deferred_signals:
        raise KeyboardInterrupt


@contextmanager
def _defer_signals() -> Iterator[None]:
    """Defer SIGINT and SIGTERM: during a write they crash HDF5, and Zarr's threads recreate deleted temporary files."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handlers = {
        signal_number: signal.signal(signal_number, lambda received, _: _deferred_signals.append(received))
        for signal_number in (signal.SIGINT, signal.SIGTERM)
        # A custom handler may not terminate the process, so it stays installed.
        if signal.getsignal(signal_number) in (signal.default_int_handler, signal.SIG_DFL)
    }
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
        if _deferred_signals:
            first_signal = _deferred_signals[0]
            _deferred_signals.clear()
            signal.raise_signal(first_signal)


def _flush_to_disk(path: Path) -> None:
    """Call `fsync` on a file, or on each file in a directory. Some file systems report a full disk only then."""
    for file in filter(Path.is_file, (path, *path.glob("**/*"))):
        with file.open("r+b") as stream:
            os.fsync(stream.fileno())


def _replace_path(path: Path, temporary_path: Path) -> None:
    """Rename `temporary_path` to `path`. Either can be a file or a directory."""
    if path.exists():
        shutil.copymode(path, temporary_path)  # preserves restrictive permissions
    needs_backup = path.exists() and (path.is_dir() or temporary_path.is_dir())
    if not needs_backup:
        temporary_path.replace(path)
        return
    # A directory cannot be replaced atomically. The backup is not hidden, so a user can find it after a crash.
    backup_path = Path(mkdtemp(prefix=f"{path.name}.previous-", dir=path.parent), path.name)
    try:
        path.rename(backup_path)
        temporary_path.rename(path)
    finally:
        if not path.exists():
            backup_path.rename(path)
        shutil.rmtree(backup_path.parent)
