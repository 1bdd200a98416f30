"""How much of the machine this process may use."""

import os


def allotted_cores() -> int:
    """Within its CPU affinity, its container's quota, and Slurm's allotment, which not every cluster enforces."""
    import joblib

    usable, allotted = joblib.cpu_count(), os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE")
    return min(usable, int(allotted or usable))
