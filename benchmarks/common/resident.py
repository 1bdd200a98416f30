"""This process's resident memory. It needs Linux."""

import re
from pathlib import Path


def resident_mib(key="VmRSS"):
    return round(int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024)


def take_peak_mib():
    """The peak since the last call."""
    peak = resident_mib("VmHWM")
    Path("/proc/self/clear_refs").write_text("5")
    return peak
