"""What a launch counts."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Statistics:
    """The traffic of one launch. There are no times, as none are modelled."""

    instructions: int = 0
    """Instructions executed. One that the warps of a warpgroup take in step counts once."""
    global_bytes_read: int = 0
    """Bytes requested, before any cache. A multicast counts once."""
    global_bytes_written: int = 0
    bank_conflicts: Counter[str] = field(default_factory=Counter)
    """Extra passes over shared memory, by source line."""
    cancelled_clusters: int = 0
    """Those whose work another took over, through cluster launch control."""
