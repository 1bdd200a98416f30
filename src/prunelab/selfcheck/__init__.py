"""`doctor --check`: every job and step on a device, against the CPU, on small models that are made on the spot."""

from prunelab.selfcheck.checks import CHECKS, run_check
from prunelab.selfcheck.models import Models

__all__ = ["CHECKS", "Models", "run_check"]
