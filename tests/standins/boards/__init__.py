"""Real boards for the NVML and amdsmi stand-ins. Each refuses what the real one refuses.

Tests get them from the fixtures `nvidia_node` and `amd_node`:

    node = nvidia_node("h100", count=8).loaded()
    node.gpus[3].links_down(2)
    node.advance(60)

For each vendor, `*_profiles` has the figures and their sources, `*_answers` works out the library's
raw answers from a GPU's state, and the vendor's own module has the states and faults. Nothing here
comes from what gpustream's drivers expect, since these boards are the check on those drivers.
"""

from tests.standins.boards.amd_profiles import AMD_BOARDS
from tests.standins.boards.node import CannotHappen
from tests.standins.boards.nvidia_profiles import NVIDIA_BOARDS

BOARDS = NVIDIA_BOARDS | AMD_BOARDS

__all__ = ["AMD_BOARDS", "BOARDS", "NVIDIA_BOARDS", "CannotHappen"]
