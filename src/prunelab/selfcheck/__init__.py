"""`doctor --check`: every job and step on a device, against the CPU, on small models that are made on the spot."""

from prunelab.selfcheck.checks import CHECKS
from prunelab.selfcheck.models import Models
from prunelab.selfcheck.running import run_check

__all__ = ["CHECKS", "Models", "run_check"]
