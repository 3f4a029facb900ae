"""Full disks, interrupts, memory limits, unusable GPUs, log files and outdated interpreters."""

import io
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import zarr

import pseudodiff
from pseudodiff import InputError, _devices, _memory, _progress
from pseudodiff._io import writers
from pseudodiff.cli.main import main

resource = pytest.importorskip("resource")
pytestmark = pytest.mark.filterwarnings("ignore:.*[Zz]arr")


@pytest.fixture(autouse=True)
def working_directory(simulated, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    writers.write_anndata(simulated, Path("in.h5ad"))


@pytest.fixture
def set_resource_limit():
    """A function that sets a soft resource limit for the duration of the test."""
    original_limits = {}

    def set_soft_limit(resource_id, soft_limit):
        original_limits[resource_id] = resource.getrlimit(resource_id)
        _, hard_limit = original_limits[resource_id]
        resource.setrlimit(resource_id, (soft_limit, hard_limit))

    yield set_soft_limit
    for resource_id, limits in original_limits.items():
        resource.setrlimit(resource_id, limits)


def run_command(options):
    return main(["run", "in.h5ad", "--n-samples", "4", *options.split()])


def read_file_contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def test_plot_saved_to_full_disk_preserves_existing_file(simulated, monkeypatch):
    def save_partially(figure, path, **options):
        Path(path).write_text("partial")
        raise OSError("No space left on device")

    pseudodiff.tl.pseudotime(simulated, n_samples=4)
    Path("plot.png").write_text("previous content")
    original_files = read_file_contents()
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", save_partially)
    with pytest.raises(OSError, match="No space"):
        pseudodiff.pl.group_order(simulated, "clusters", save="plot.png", show=False)
    assert read_file_contents() == original_files


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("output", ["out.h5ad", "out.zarr"])
def test_signal_during_write_modifies_no_file(output, signal_number, monkeypatch):
    Path("out.csv").write_text("previous content")
    original_files = read_file_contents()
    write_calls = []
    target_class, method_name = (
        (writers._DeferredErrorFile, "write") if "h5ad" in output else (zarr.storage.LocalStore, "set")
    )
    original_write = getattr(target_class, method_name)

    def write_with_signal(self, *arguments):
        write_calls.append(1)
        if len(write_calls) in (5, 6):  # the signal arrives twice
            os.kill(os.getpid(), signal_number)
        return original_write(self, *arguments)

    monkeypatch.setattr(target_class, method_name, write_with_signal)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores SIGINT
    try:
        assert run_command(f"-o {output} --csv out.csv --force") == 130
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert read_file_contents() == original_files


@pytest.fixture
def unusable_gpu(monkeypatch):
    original_ones = torch.ones

    def create_ones_or_raise(*shape, **options):
        if "cuda" in str(options.get("device")):
            raise RuntimeError("CUDA error: no kernel image is available\nSecond line.")
        return original_ones(*shape, **options)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", create_ones_or_raise)


def test_unusable_gpu_falls_back_or_raises(unusable_gpu, simulated, caplog):
    assert _devices.resolve_device(None) == _devices.resolve_training_device(None) == "cpu"
    assert "no kernel image" in caplog.text
    with pytest.raises(InputError, match=r"cannot be used \(CUDA error: no kernel image is available\)"):
        pseudodiff.tl.pseudotime(simulated, device="cuda")


def test_usable_gpu_is_default_for_training_only(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(_devices, "_find_device_failure", lambda device: None)
    assert (_devices.resolve_training_device(None), _devices.resolve_device(None)) == ("cuda", "cpu")


def raise_cuda_out_of_memory():
    raise torch.cuda.OutOfMemoryError("CUDA out of memory.\nTried to allocate 2 GiB")


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**58), lambda: bytearray(2**60), raise_cuda_out_of_memory])
def test_out_of_memory_prints_one_line(allocate, monkeypatch, capsys):
    monkeypatch.setattr("pseudodiff.cli.run.pseudotime", lambda *_, **__: allocate())
    assert run_command("--csv out.csv") == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "Out of memory" in line


@pytest.mark.parametrize(
    ("membership", "directory", "limit_file", "usage_file", "cache_key"),
    [
        ("0::/job/step", "job", "memory.max", "memory.current", "inactive_file"),
        ("4:memory:/job/step", "memory/job", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ("0::/hidden", ".", "memory.max", "memory.current", "active_file"),
    ],
)
def test_memory_check_respects_cgroup_limits(
    membership, directory, limit_file, usage_file, cache_key, simulated, monkeypatch
):
    Path(directory, "step").mkdir(parents=True)
    files = {
        limit_file: 9_000_000,
        usage_file: 8_000_000,
        "memory.stat": f"{cache_key} 2000000",
        f"step/{limit_file}": "max",
    }
    for name, content in files.items():
        Path(directory, name).write_text(f"{content}\n")
    Path("cgroup").write_text(f"3:cpu,cpuacct:/\n{membership}\n")
    monkeypatch.setattr(_memory, "CGROUP_MEMBERSHIP_FILE", Path("cgroup"))
    monkeypatch.setattr(_memory, "CGROUP_ROOT", Path())
    assert _memory.get_available_memory() == 3_000_000
    with pytest.raises(InputError, match="Lower `n_samples`"):
        pseudodiff.tl.pseudotime(simulated, n_samples=2000)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces this limit")
def test_memory_check_respects_ulimit(set_resource_limit):
    import psutil

    set_resource_limit(resource.RLIMIT_AS, psutil.Process().memory_info().vms + 300_000_000)
    assert 100_000_000 < _memory.get_available_memory() < 350_000_000


def test_errors_and_warnings_use_option_names(capsys, caplog, monkeypatch):
    assert run_command("--csv out.csv --batch-key donor") == 2
    assert "error: --batch-key: No" in capsys.readouterr().err
    assert main(["run", "in.h5ad", "--csv", "out.csv", "--root", "Stage 1"]) == 2
    assert "pass 'clusters=Stage 1'." in capsys.readouterr().err
    Path("existing.safetensors").touch()
    assert main(["train", "-o", "existing.safetensors"]) == 2
    assert "pass --force to" in capsys.readouterr().err
    monkeypatch.setattr("pseudodiff._results.pseudotime.DIRECTION_CONFIDENCE_THRESHOLD", 2)
    assert run_command("--csv out.csv") == 0
    assert "--root" in caplog.text
    assert "`" not in caplog.text


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_bar_is_shown_only_in_terminal(is_terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    assert list(_progress.create_progress_bar(range(3), delay=0, mininterval=0)) == [0, 1, 2]
    assert bool(stream.getvalue()) == is_terminal


@pytest.mark.skipif(not shutil.which("make"), reason="requires make")
def test_make_recreates_environment_with_outdated_python():
    def run_make(python):
        command = ["make", "-f", Path(__file__).parents[1] / "Makefile", "venv", "VENV=.venv", f"PYTHON={python}"]
        return subprocess.run(command, capture_output=True, text=True)

    Path(".venv/bin").mkdir(parents=True)
    Path(".venv/bin/python").symlink_to(shutil.which("false"))  # fails the version check
    for name in ("pyvenv.cfg", ".installed"):
        Path(".venv", name).touch()
    assert "Python 3.14 or later" in run_make("false").stderr
    assert Path(".venv/.installed").exists()
    Path("python_without_pip").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@" --without-pip\n')
    assert run_make("sh python_without_pip").returncode == 0
    assert not Path(".venv/.installed").exists()
    Path(".venv/.installed").touch()
    assert run_make("false").returncode == 0
    assert Path(".venv/.installed").exists()
