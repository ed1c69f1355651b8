"""Tells a subject's refusal of a case from torch's own NotImplementedError, which is a fault like any other."""

import dis
from pathlib import Path

import torch

_TORCH = Path(torch.__file__).parent


def is_refusal(error: BaseException) -> bool:
    """Whether it is a NotImplementedError from a `raise` statement outside torch. Native code has no such statement."""
    origin = error.__traceback__
    while origin is not None and origin.tb_next is not None:
        origin = origin.tb_next
    if origin is None or not isinstance(error, NotImplementedError):
        return False
    code = origin.tb_frame.f_code
    is_raised_here = dis.opname[code.co_code[origin.tb_lasti]] == "RAISE_VARARGS"
    return is_raised_here and not Path(code.co_filename).is_relative_to(_TORCH)
