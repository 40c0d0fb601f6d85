"""The array that a quantized or frozen weight's `numpy()` gives."""

from typing import Any

import numpy as np

from .._torch import tree_map_only


class ReadOnly(np.ndarray[Any, Any]):
    """A copy, where torch would share memory. NumPy's own refusal to write to it would not say why."""

    def __setitem__(self, index: Any, value: Any) -> None:
        _require_writable(self)
        super().__setitem__(index, value)

    def fill(self, value: Any) -> None:
        self[...] = value

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        for each in inputs[:1] if method == "at" else options.get("out", ()):
            _require_writable(each)
        inputs, options = tree_map_only(ReadOnly, np.asarray, (inputs, options))
        return getattr(ufunc, method)(*inputs, **options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.array(self).__reduce_ex__(protocol)


def _require_writable(array: Any) -> None:
    if isinstance(array, ReadOnly) and not array.flags.writeable:
        raise ValueError("this array is a read-only copy of a frozen or quantized weight. Write to the tensor itself.")
