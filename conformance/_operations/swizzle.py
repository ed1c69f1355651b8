"""Plain bytes into a hardware layout."""

from typing import Any

import numpy as np

import mxref
from conformance._core.keywords import flag
from conformance._core.kind import Kind
from conformance._core.operation import Operation
from conformance._core.parameter import Parameter
from conformance._core.signature import UNLIMITED, Dimension, Signature
from conformance._operations.declaration import Declaration
from conformance._stages.layout import Rearrange


def swizzle(declared: Declaration) -> Operation:
    """`f(data) -> bytes`. A layout of whole scales takes and gives floats, in each of `dtypes`."""

    def pad_to(keyword: str, multiples: Any) -> list[int]:
        mxref.swizzled_shape(layout, (1, 1), pad_to=multiples)
        return [int(multiple) for multiple in np.broadcast_to(multiples, 2)]

    layout = declared.layout(*declared.formats(1, "one layout, such as 'blackwell_scale'"))
    declared.accept({"batched": flag, "exact": flag})
    rows, columns = declared.dimension("rows", "row_multiple", "max_rows"), declared.last_dimension("columns", 1)
    kind = Kind.of_numbers("uint8") if layout.item_bits else None
    signature = Signature(
        (Dimension("batch", limit=UNLIMITED if declared.options.get("batched") else 1), rows, columns),
        (Parameter("data", ("batch", "rows", "columns"), kind, batched=True),),
        (Parameter("swizzled bytes" if kind else "swizzled scales", None, kind),),
    )
    return declared.operation(signature, Rearrange(layout, tuple(declared.get("pad_to", pad_to, (1, 1)))))
