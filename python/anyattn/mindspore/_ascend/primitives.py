"""The primitives that the layers use.

They call no function of `mindspore.ops`, and their helpers are methods. The graph compiler fails if a `bprop` calls a
plain function that has a branch, and that the rest of the graph calls too.
"""

from mindspore import ops

cast, reshape, window = ops.Cast(), ops.Reshape(), ops.Slice()
depend, stop_gradient = ops.Depend(), ops.StopGradient()
join_rows, join_channels, halve_channels = ops.Concat(2), ops.Concat(3), ops.Split(3, 2)
zeros, zeros_like, positions, fill = ops.Zeros(), ops.ZerosLike(), ops.Range(), ops.MaskedFill()
exp, absolute, maximum, softmax = ops.Exp(), ops.Abs(), ops.Maximum(), ops.Softmax(3)
negate, both, either = ops.LogicalNot(), ops.LogicalAnd(), ops.LogicalOr()
sums, maxima, all_of = ops.ReduceSum(keep_dims=True), ops.ReduceMax(keep_dims=True), ops.ReduceAll(keep_dims=True)
times, times_transposed = ops.BatchMatMul(), ops.BatchMatMul(transpose_b=True)
transposed_times = ops.BatchMatMul(transpose_a=True)
