"""How much of the machine this process may use."""

import os


def allotted_cores() -> int:
    """Count the cores within the CPU affinity, the container's quota and Slurm's allotment, enforced or not."""
    import joblib

    usable = joblib.cpu_count()
    allotted = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE")
    return min(usable, int(allotted or usable))
