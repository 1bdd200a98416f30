"""The memory that a prune will take, from shapes alone."""

from typing import Any

from prunelab.models.layers import find_blocks, parameter_bytes, parameter_count
from prunelab.models.matrices import Coverage

SOLVER_COPIES = 4  # of the widest Hessian or matrix, while it is factored and solved


def memory_estimate(
    module: Any, coverage: Coverage, windows: int, window: int, itemsize: int | None = None
) -> dict[str, int]:
    """Bytes. The device holds one block, the shell and the statistics; the rest may stay on the host."""
    itemsize = itemsize or parameter_bytes(module) // parameter_count(module)
    blocks = [parameter_count(block) for block in find_blocks(module).values()]
    weights = [matrix.weight for matrix in max(coverage.blocks, key=len)]
    widest_input, largest = max(each.shape[1] for each in weights), max(each.numel() for each in weights)
    resident = itemsize * (parameter_count(module) - sum(blocks) + max(blocks)) + 3 * 4 * window * widest_input
    hessians = sum(each.shape[1] ** 2 for each in weights) + SOLVER_COPIES * max(widest_input**2, largest)
    return {
        "weights": itemsize * parameter_count(module),
        "activations": itemsize * windows * window * next(module.get_input_embeddings().parameters()).shape[1],
        "device, Wanda": resident + 3 * 4 * largest,
        "device, SparseGPT": resident + 4 * hessians,
    }
