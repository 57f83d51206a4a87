"""What a run cost. The runner and the peers' scripts both use it, so it needs only the standard library."""

import re
import resource
import sys
from pathlib import Path


def get_peak_megabytes(pid: int | str = "self") -> float:
    """The most memory that this process, or on Linux another, has held."""
    if sys.platform == "linux":  # there, getrusage starts from the parent's peak
        [kilobytes] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
        return int(kilobytes) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
