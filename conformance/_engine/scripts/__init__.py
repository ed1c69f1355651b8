"""The words of a finding's script in each array library. They are text, so no library is imported here."""

import base64
import lzma
import textwrap
from dataclasses import dataclass

import numpy as np

from conformance._core.case import Array

_MOST_LISTED = 512
# A terminal drops what is pasted beyond 4,096 characters of a line.
_LONGEST_LINE = 2000


@dataclass(frozen=True)
class Words:
    # What follows the imports of Python's own modules. It takes `device`.
    head: str
    # Definitions, each under the text that uses it. Later ones may use `place`.
    helpers: dict[str, str]
    # Expressions, with the fields that each takes.
    dtype: str  # name
    literal: str  # values, dtype
    empty: str  # shape, dtype
    moved: str  # variable
    far: str  # variable, shape, strides, length, dtype
    # For `t` among the inputs: zeros in its place, if it is a plain matrix.
    decoy: str
    is_array: str
    # Statements.
    wait: tuple[str, ...]
    stray_stores: str

    def dtype_of(self, array: Array) -> str:
        return self.dtype.format(name=array.dtype.name)

    def array(self, array: Array) -> str:
        """Source text for a CPU array with these very bits: as numbers where they are few."""
        dtype = self.dtype_of(array)
        if not array.size:
            return self.empty.format(shape=array.shape, dtype=dtype)
        if array.size > _MOST_LISTED:
            packed = base64.b64encode(lzma.compress(array.tobytes(), preset=2)).decode()
            pieces = (f'"{packed[at : at + _LONGEST_LINE]}"' for at in range(0, len(packed), _LONGEST_LINE))
            return "unpack({}, {}, {})".format("\n    ".join(pieces), dtype, array.shape)
        with np.errstate(invalid="ignore"):
            numbers = array if array.dtype.kind in "biu" else array.astype(np.float64)
        if np.isfinite(numbers).all():
            listed = textwrap.fill(str(numbers.tolist()), _LONGEST_LINE, break_on_hyphens=False)
            return self.literal.format(values=listed, dtype=dtype)
        return f"{self.array(array.view(f'i{array.itemsize}'))}.view({dtype})"
