"""Map a function over fixed blocks of rows: serially, or as Dask tasks if a layer is a Dask array."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix

from pseudodiff._input.counts import CountReader, ValidatedBlock, validate_block
from pseudodiff._input.storage import is_dask
from pseudodiff._progress import create_progress_bar

BLOCK_ROWS = 4096  # changing this changes the result for a given seed, because noise is drawn per block

# Maps the shared argument and the stored rows of each layer to the output of one block.
type _BlockTask = Callable[[Any, dict[str, Any]], Any]


def map_blocks[SharedArgument, BlockArgument, Output](
    reader: CountReader,
    cell_mask: np.ndarray,
    function: Callable[[SharedArgument, BlockArgument, ValidatedBlock], Output],
    shared_argument: SharedArgument,
    get_block_argument: Callable[[np.ndarray], BlockArgument],
    description: str,
) -> Iterator[tuple[np.ndarray, Output]]:
    """Yield `rows, function(shared_argument, get_block_argument(rows), block)` for each block, in row order.

    `rows` are the indices in the block where `cell_mask` [cells] is True; blocks without any are skipped.
    `shared_argument` is sent to each worker once. `get_block_argument` runs in the calling process, so that a task
    carries the data of its block only. `description` labels the progress bar.
    """
    block_rows = []
    tasks: dict[int, _BlockTask] = {}  # by the first row of the block
    for start in range(0, reader.n_obs, BLOCK_ROWS):
        offsets = np.flatnonzero(cell_mask[start : start + BLOCK_ROWS])
        if len(offsets):
            rows = start + offsets
            block_rows.append(rows)
            tasks[start] = partial(_process_block, function, get_block_argument(rows), offsets, reader.is_gene)
    run_tasks = _run_with_dask if any(map(is_dask, reader.layers.values())) else _run_serially
    outputs = run_tasks(reader, tasks, shared_argument, partial(create_progress_bar, desc=description))
    return zip(block_rows, outputs, strict=True)


def assemble_blocks(
    blocks: Iterable[tuple[np.ndarray, np.ndarray]], n_rows: int, widths: Sequence[int]
) -> list[np.ndarray]:
    """Assemble `(rows, values)` blocks into one float32 array [n_rows, width] for each of the `widths`.

    The columns of `values` [rows, sum(widths)] are split in that order. Rows that are in no block are NaN.
    """
    arrays = [np.full((n_rows, width), np.nan, np.float32) for width in widths]
    split_indices = np.cumsum(widths)[:-1]
    for rows, values in blocks:
        for array, columns in zip(arrays, np.hsplit(values, split_indices), strict=True):
            array[rows] = columns
    return arrays


def _process_block(
    function: Callable,
    block_argument: Any,
    offsets: np.ndarray,
    is_gene: np.ndarray,
    shared_argument: Any,
    layers: dict[str, Any],
) -> Any:
    selected = {name: block if block.shape[0] == len(offsets) else block[offsets] for name, block in layers.items()}
    return function(shared_argument, block_argument, validate_block(selected, is_gene))


def _run_serially(
    reader: CountReader, tasks: dict[int, _BlockTask], shared_argument: Any, progress_factory: Callable
) -> Iterator[Any]:
    for start, task in progress_factory(tasks.items(), unit="block"):
        yield task(shared_argument, {name: _slice_block(matrix, start) for name, matrix in reader.layers.items()})


def _slice_block(matrix: Any, start: int) -> Any:
    stop = min(start + BLOCK_ROWS, matrix.shape[0])
    if not isinstance(matrix, csr_matrix):
        return matrix[start:stop]
    # SciPy's slicing tests the column index of every entry, and is several times slower.
    indptr = matrix.indptr[start : stop + 1]
    entries = slice(indptr[0], indptr[-1])
    shape = (stop - start, matrix.shape[1])
    return csr_matrix((matrix.data[entries], matrix.indices[entries], indptr - indptr[0]), shape)


def _run_with_dask(
    reader: CountReader, tasks: dict[int, _BlockTask], shared_argument: Any, progress_factory: Callable
) -> Iterator[Any]:
    import dask
    from tqdm.dask import TqdmCallback

    layer_blocks = {name: _split_delayed_blocks(matrix) for name, matrix in reader.layers.items()}
    # A graph node rather than scattered data, so that the scheduler can recompute it after a worker fails.
    delayed_argument = dask.delayed(shared_argument, traverse=False, pure=False)
    delayed_outputs = []
    for start, task in tasks.items():
        layers = {name: blocks[start // BLOCK_ROWS] for name, blocks in layer_blocks.items()}
        delayed_outputs.append(dask.delayed(task, pure=False)(delayed_argument, layers))

    if client := _get_distributed_client():
        futures = client.compute(delayed_outputs)
        for _ in progress_factory(tasks, unit="block"):
            yield futures.pop(0).result()  # releasing a future frees its result on the cluster
    else:
        with TqdmCallback(tqdm_class=progress_factory, unit="task"):
            outputs = list(dask.compute(*delayed_outputs))
        while outputs:
            yield outputs.pop(0)


def _split_delayed_blocks(matrix: Any) -> list[Any]:
    import dask

    if is_dask(matrix):
        return list(matrix.rechunk((BLOCK_ROWS, -1)).to_delayed().ravel())
    starts = range(0, matrix.shape[0], BLOCK_ROWS)
    return [dask.delayed(_slice_block(matrix, start), traverse=False, pure=False) for start in starts]


def _get_distributed_client() -> Any:
    """Return the default `dask.distributed` client, or None if the user has not created one."""
    if "distributed" not in sys.modules:
        return None
    try:
        return sys.modules["distributed"].default_client()
    except ValueError:
        return None
