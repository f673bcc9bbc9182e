"""Random strides, offsets and alignments."""

import math

from hypothesis import strategies as st

layouts = st.tuples(
    st.permutations(range(4)) | st.permutations(range(3)).map(lambda order: [*order, 3]),
    st.just((1, 1, 1, 1)) | st.tuples(*[st.integers(1, 2)] * 4),
    st.sampled_from([0, 1, 8]),
    st.sampled_from([0, 1, 4, 8]),
)


def strided_copy(tensor, order, steps, padding, offset):
    """The same values inside a buffer of NaN (or of True), with the axes stored in `order`."""
    strides, extent = [0] * 4, 1
    for axis in reversed(order):
        strides[axis] = extent * steps[axis]
        extent = strides[axis] * tensor.shape[axis] + padding
    memory = tensor.new_full((offset + extent,), math.nan if tensor.is_floating_point() else True)
    return memory.as_strided(tensor.shape, strides, offset).copy_(tensor)
