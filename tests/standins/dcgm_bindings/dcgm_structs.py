"""What gpustream uses of DCGM's module of this name, under DCGM's names."""
# ruff: noqa: N801, N802

import ctypes
import os
from types import SimpleNamespace

c_dcgmConnectV2Params_v2 = c_dcgmGroupEntityPair_t = SimpleNamespace  # noqa: N816


class DCGMError(Exception):
    def __init__(self, value):
        super().__init__(f"DCGM error {value}")
        self.value = value


class c_dcgm_link_t:
    """DCGM 3 has a narrower index, and misspells the attribute."""

    if os.environ.get("DCGM_STANDIN_VERSION") == "3":
        _fields = (("index", ctypes.c_uint8),)
    else:
        _fields_ = (("index", ctypes.c_uint16),)


class Content(ctypes.Union):
    _fields_ = (("i64", ctypes.c_int64), ("dbl", ctypes.c_double), ("str", ctypes.c_char * 256))


def _dcgmInit():
    pass
