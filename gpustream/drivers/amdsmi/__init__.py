"""AMD GPUs, through the amdsmi wrapper.

"Not supported" comes as an exception, "N/A", all ones, a missing key or a plain 0, depending on
the wrapper's version and the board.
"""
