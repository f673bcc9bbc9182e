"""Calls a `mask_mod` on symbols, which note the steps of its mask program.

Whatever a symbol lacks raises, and the `mask_mod` then runs in torch, which also reports any fault of its own.
"""

import functools
import numbers
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from anyattn._attention.mask_mod import MaskMod
from anyattn._attention.mask_program import DTYPES, Operation, Program, Step
from anyattn._torch.private import has_storage

_TYPES = {dtype: place for place, dtype in enumerate(DTYPES)}
_HALVES = torch.float16, torch.bfloat16  # torch rounds to them after each operation, so they are only compared
_COMPARISONS = Operation.LESS, Operation.LESS_EQUAL, Operation.EQUAL
_LONGEST_VECTOR = 32

_Number = bool | int | float


def trace(mask_mod: MaskMod, device: torch.device) -> Program | None:
    """None if the steps cannot express it."""
    tape = _Tape(device)
    places = [_Symbol(tape, torch.int64, [tape.add(Operation(axis), torch.int64)]) for axis in range(4)]
    try:
        result = tape.symbol(mask_mod(*places))
        _require(result.ndim == 0)
        reads = tape.reads[tape.add(Operation.CONVERT, torch.bool, *result.steps)]
    except Exception:
        return None
    return Program(tape.steps, bool(reads & 1 << Operation.SAMPLE), bool(reads & 1 << Operation.HEAD))


def _require(condition: object) -> None:
    if not condition:
        raise NotImplementedError


class _Tape:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.steps: list[Step] = []
        self.reads: list[int] = []  # for each step, a bit for each of the four arguments that it depends on
        self._arrays: dict[object, Tensor] = {}

    def add(self, operation: Operation, dtype: torch.dtype, *operands: int, number: object = 0) -> int:
        reads = 1 << operation if operation < Operation.CONSTANT else 0
        for operand in operands:
            reads |= self.reads[operand]
        a, b, c, *_ = *operands, 0, 0, 0
        self.steps.append((operation, _TYPES[dtype], a, b, c, number))
        self.reads.append(reads)
        return len(self.steps) - 1

    def constant(self, number: _Number, dtype: torch.dtype = torch.int64) -> int:
        if dtype in _HALVES:
            _require(torch.tensor(number, dtype=dtype, device="cpu").item() == number)
        elif not dtype.is_floating_point and dtype != torch.bool:
            _require(torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max)
        number = float(number) if dtype.is_floating_point else int(bool(number) if dtype == torch.bool else number)
        return self.add(Operation.CONSTANT, dtype, number=number)

    def array(self, tensor: Tensor) -> Tensor:
        """The memory from its first element to its last."""
        _require(type(tensor) in (Tensor, torch.nn.Parameter) and has_storage(tensor) and not tensor.is_neg())
        _require(tensor.device == self.device and tensor.numel() > 0)
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        if (key := (tensor.data_ptr(), span, tensor.dtype)) not in self._arrays:
            self._arrays[key] = tensor.detach().as_strided((span,), (1,))  # it raises if the storage has been freed
        return self._arrays[key]

    def operand(self, value: object) -> "_Symbol | _Number":
        if isinstance(value, (_Symbol, bool)):
            return value
        if isinstance(value, numbers.Real):
            return int(value) if isinstance(value, numbers.Integral) else float(value)
        assert isinstance(value, Tensor)
        if value.device != self.device and value.is_cpu and value.ndim == 0:
            _require(not value.is_floating_point())  # torch's kernels divide by it as by a Python number
            return _Symbol(self, value.dtype, [self.constant(value.item(), value.dtype)])
        return _Part(self, value, 0, None)

    def symbol(self, value: object) -> "_Symbol":
        symbol = self.operand(value)
        assert isinstance(symbol, _Symbol)
        return symbol


class _Symbol:
    """Stands for a tensor with no axis, or with a short one. It has a step for each element."""

    def __init__(self, tape: _Tape, dtype: torch.dtype, steps: list[int], ndim: int = 0) -> None:
        self.tape, self.device, self.dtype, self.steps, self.ndim = tape, tape.device, dtype, steps, ndim

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__
        _require((getattr(func, "__module__", None) or "torch") in ("torch", "torch._tensor"))
        return (_METHODS if func is getattr(Tensor, name, None) else _FUNCTIONS)[name](*args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Any:
        return functools.partial(_METHODS[name], self)  # a KeyError, which `hasattr` does not hide

    def __bool__(self) -> bool:
        raise NotImplementedError

    def __iter__(self) -> Iterator["_Symbol"]:
        _require(self.ndim == 1)
        return (_Symbol(self.tape, self.dtype, [step]) for step in self.steps)

    def __getitem__(self, index: Any) -> "_Symbol":
        (position,) = (x for x in (index if isinstance(index, tuple) else (index,)) if x is not ...)
        _require(self.ndim == 1 and type(position) is int)
        return _Symbol(self.tape, self.dtype, [self.steps[position]])


class _Part(_Symbol):
    """A captured tensor, whose first `axis` axes have been indexed. Its elements are loaded when they are needed."""

    def __init__(self, tape: _Tape, tensor: Tensor, axis: int, offset: int | None) -> None:
        self.tape, self.device, self.dtype, self.ndim = tape, tape.device, tensor.dtype, tensor.ndim - axis
        self._tensor, self._axis, self._offset = tensor, axis, offset

    @functools.cached_property
    def steps(self) -> list[int]:  # type: ignore[override]
        if self.ndim > 0:
            _require(self.ndim == 1 and 0 < self._tensor.shape[-1] <= _LONGEST_VECTOR)
            return [self[position].steps[0] for position in range(self._tensor.shape[-1])]
        offset = self.tape.constant(0) if self._offset is None else self._offset
        return [self.tape.add(Operation.LOAD, self.dtype, offset, number=self.tape.array(self._tensor))]

    def __getitem__(self, index: Any) -> _Symbol:
        if "steps" in vars(self):  # they may have changed in place
            return super().__getitem__(index)
        tape, axis, offset = self.tape, self._axis, self._offset
        indices = list(index) if isinstance(index, tuple) else [index]
        if indices[-1] is ... or (indices[0] is ... and len(indices) == self.ndim + 1):
            indices.pop(-1 if indices[-1] is ... else 0)
        _require(len(indices) <= self.ndim)
        while isinstance(indices[-1], slice):
            _require(indices.pop() == slice(None))
        for position in map(tape.operand, indices):
            size, stride = self._tensor.shape[axis], self._tensor.stride(axis)
            if isinstance(position, _Symbol):
                _require(position.ndim == 0 and position.dtype in (torch.int32, torch.int64))
                step = tape.add(Operation.INDEX, torch.int64, *position.steps, number=size)
                step = step if stride == 1 else tape.add(Operation.MULTIPLY, torch.int64, step, tape.constant(stride))
            else:
                _require(type(position) is int and -size <= position < size)
                step = tape.constant(position % size * stride)
            axis, offset = axis + 1, step if offset is None else tape.add(Operation.ADD, torch.int64, offset, step)
        return _Part(tape, self._tensor, axis, offset)


def _tape_of(*values: object) -> _Tape:
    return next(value.tape for value in values if isinstance(value, _Symbol))


@functools.cache
def _promoted(default: torch.dtype, *kinds: Any) -> torch.dtype:
    """A kind is a Python type, or a dtype and a number of axes."""
    a, b = (x() if isinstance(x, type) else torch.empty((1,) * x[1], dtype=x[0], device="cpu") for x in kinds)
    return torch.result_type(a, b)


def _apply(
    operation: Operation, *values: object, dtype: torch.dtype | None = None, real: bool | None = None
) -> _Symbol:
    """By default the first two set the dtype. `real` makes integers floats if True, and refuses floats if False."""
    tape = _tape_of(*values)
    operands = [tape.operand(value) for value in values]
    if dtype is None:
        kinds: list[Any] = [(x.dtype, x.ndim) if isinstance(x, _Symbol) else type(x) for x in operands[:2]]
        dtype = _promoted(torch.get_default_dtype(), kinds[0], kinds[-1])
    if real and not dtype.is_floating_point:
        dtype = torch.get_default_dtype()
    _require(real is not False or not dtype.is_floating_point)
    symbols = [x for x in operands if isinstance(x, _Symbol)]
    _require(dtype not in _HALVES or (operation in _COMPARISONS and all(x.dtype == dtype for x in symbols)))
    columns = [x.steps if isinstance(x, _Symbol) else [tape.constant(x, dtype)] for x in operands]
    length = max(map(len, columns))
    rows = zip(*(steps * length if len(steps) == 1 else steps for steps in columns), strict=True)
    steps = [tape.add(operation, dtype, *row) for row in rows]
    return _Symbol(tape, torch.bool if operation in _COMPARISONS else dtype, steps, max(x.ndim for x in symbols))


def _unary(operation: Operation) -> Callable[[Any], _Symbol]:
    def apply(x: _Symbol) -> _Symbol:
        _require(operation == Operation.SQRT or x.device.type == "cuda")  # on the CPU, torch's last bit is not libm's
        return _apply(operation, x, real=True)

    return apply


def _binary(operation: Operation, real: bool | None = None) -> Callable[[Any, Any], _Symbol]:
    return lambda x, other: _apply(operation, x, other, real=real)


def _logical(operation: Operation) -> Callable[[Any, Any], _Symbol]:
    return lambda x, other: _apply(operation, x, other, dtype=torch.bool)


def _swapped(function: Callable[[Any, Any], _Symbol]) -> Callable[[Any, Any], _Symbol]:
    return lambda x, other: function(other, x)


def _in_place(function: Callable[..., _Symbol]) -> Callable[..., _Symbol]:
    def change(x: _Symbol, *arguments: Any, **options: Any) -> _Symbol:
        result = function(x, *arguments, **options)
        _require(isinstance(x, _Symbol) and result.ndim == x.ndim and torch.can_cast(result.dtype, x.dtype))
        x.steps[:] = _convert(result, x.dtype).steps
        return x

    return change


def _convert(x: _Symbol, dtype: torch.dtype) -> _Symbol:
    return x if dtype == x.dtype else _apply(Operation.CONVERT, x, dtype=dtype)


def _to(x: _Symbol, *targets: Any, dtype: torch.dtype | None = None, device: Any = None) -> _Symbol:
    for target in (*targets, dtype, device):
        if isinstance(target, torch.dtype):
            x = _convert(x, target)
        elif target is not None:
            _require(torch.device(target) in (x.device, torch.device(x.device.type)))
    return x


def _full(x: _Symbol, size: Any, fill_value: Any, *, dtype: torch.dtype | None = None, device: Any = None) -> _Symbol:
    _require(len(size) == 0 and isinstance(fill_value, (int, float)) and isinstance(x, _Symbol))
    return _to(_Symbol(x.tape, dtype or x.dtype, [x.tape.constant(fill_value, dtype or x.dtype)]), device)


def _full_like(x: _Symbol, fill_value: Any, **options: Any) -> _Symbol:
    return _full(x, (1,) * x.ndim, fill_value, **options)


def _unsqueeze(x: _Symbol, dim: int) -> _Symbol:
    """A view, so it shares the list of steps."""
    _require(x.ndim == 0 and dim in (0, -1))
    return _Symbol(x.tape, x.dtype, x.steps, 1)


def _subtract(x: Any, other: Any) -> _Symbol:
    _require(all(getattr(value, "dtype", type(value)) not in (torch.bool, bool) for value in (x, other)))
    return _apply(Operation.SUBTRACT, x, other)


def _divide(x: Any, other: Any, *, rounding_mode: str | None = None) -> _Symbol:
    if rounding_mode is not None:
        operation = {"floor": Operation.FLOOR_DIVIDE, "trunc": Operation.DIVIDE}[rounding_mode]
        return _apply(operation, x, other, real=False)
    if isinstance(other, numbers.Real) and x.device.type == "cuda":  # as torch's kernel there does it
        x = x if x.dtype.is_floating_point else _convert(x, torch.get_default_dtype())
        return _apply(Operation.MULTIPLY, x, _apply(Operation.DIVIDE, 1, _full(x, (), float(other))))
    return _apply(Operation.DIVIDE, x, other, real=True)


def _remainder(rounding_mode: str) -> Callable[[Any, Any], _Symbol]:
    def remainder(x: Any, other: Any) -> _Symbol:
        quotient = _divide(x, other, rounding_mode=rounding_mode)
        product = _apply(Operation.MULTIPLY, quotient, other, dtype=quotient.dtype)
        return _apply(Operation.SUBTRACT, x, product, dtype=quotient.dtype)

    return remainder


def _power(x: _Symbol, exponent: Any) -> _Symbol:
    _require(isinstance(exponent, (int, float)) and exponent in (0.5, 2, 3) and x.dtype != torch.bool)
    x = _apply(Operation.MULTIPLY, x, type(exponent)(1))  # for the dtype
    return _apply(Operation.SQRT, x) if exponent == 0.5 else functools.reduce(operator.mul, [x] * int(exponent))


def _negate(x: _Symbol) -> _Symbol:
    return _apply(Operation.MULTIPLY, x, -1) if x.dtype.is_floating_point else _subtract(0, x)


def _absolute(x: _Symbol) -> _Symbol:
    if x.dtype.is_floating_point:  # the sum turns -0 into 0
        return _apply(Operation.ADD, _apply(Operation.MAXIMUM, x, _negate(x)), 0)
    return _apply(Operation.MAXIMUM, x, x if x.dtype == torch.uint8 else _negate(x))


def _invert(x: _Symbol) -> _Symbol:
    return _apply(Operation.XOR, x, {torch.bool: True, torch.uint8: 255}.get(x.dtype, -1), real=False)


def _floor(x: _Symbol) -> _Symbol:
    return _apply(Operation.FLOOR if x.dtype.is_floating_point else Operation.CONVERT, x)


def _clamp(x: Any, min: Any = None, max: Any = None) -> _Symbol:
    x = _tape_of(x, min, max).symbol(x)
    _require(min is not None or max is not None)
    x = x if min is None else _apply(Operation.MAXIMUM, x, min)
    return x if max is None else _apply(Operation.MINIMUM, x, max)


def _where(condition: Any, input: Any, other: Any) -> _Symbol:
    _require(condition.dtype == torch.bool)
    return _apply(Operation.SELECT, input, other, condition)


def _reduction(operation: Operation, kind: Callable[[torch.dtype], torch.dtype]) -> Callable[..., _Symbol]:
    def reduce(x: _Symbol, dim: int | None = None) -> _Symbol:
        _require(dim is None or (type(dim) is int and dim in (0, -1)))
        first, *rest = x if x.ndim else [x]
        result = _apply(Operation.CONVERT, first, dtype=kind(x.dtype))
        for element in rest:
            result = _apply(operation, result, element, dtype=result.dtype)
        return result

    return reduce


def _extreme(operation: Operation) -> Callable[..., _Symbol]:
    def extreme(x: Any, other: Any = None) -> _Symbol:
        _require(other is None or isinstance(other, (_Symbol, Tensor)))  # an integer is an axis
        return _reduction(operation, lambda dtype: dtype)(x) if other is None else _apply(operation, x, other)

    return extreme


def _as_bool(dtype: torch.dtype) -> torch.dtype:
    _require(dtype != torch.uint8)  # of which torch's result is one too
    return torch.bool


def _index(tensor: Tensor, index: Any) -> _Symbol:
    return _tape_of(*index if isinstance(index, tuple) else (index,)).symbol(tensor)[index]


# By the names of Python's operators, which have reflected and in-place forms.
_OPERATORS: dict[str, Callable[..., _Symbol]] = {
    "add": _binary(Operation.ADD),
    "sub": _subtract,
    "mul": _binary(Operation.MULTIPLY),
    "truediv": _divide,
    "floordiv": _binary(Operation.FLOOR_DIVIDE, real=False),
    "mod": _remainder("floor"),
    "pow": _power,
    "and": _binary(Operation.AND, real=False),
    "or": _binary(Operation.OR, real=False),
    "xor": _binary(Operation.XOR, real=False),
    "lshift": _binary(Operation.SHIFT_LEFT, real=False),
    "rshift": _binary(Operation.SHIFT_RIGHT, real=False),
}
_SPECIAL: dict[str, Callable[..., _Symbol]] = {
    **_OPERATORS,
    **{f"r{name}": _swapped(function) for name, function in _OPERATORS.items()},
    **{f"i{name}": _in_place(function) for name, function in _OPERATORS.items()},
    "rtruediv": lambda x, other: _apply(Operation.MULTIPLY, _divide(1, x), other),  # as Tensor defines it
    "lt": _binary(Operation.LESS),
    "le": _binary(Operation.LESS_EQUAL),
    "gt": _swapped(_binary(Operation.LESS)),
    "ge": _swapped(_binary(Operation.LESS_EQUAL)),
    "eq": _binary(Operation.EQUAL),
    "ne": lambda x, other: _invert(_apply(Operation.EQUAL, x, other)),
    "neg": _negate,
    "abs": _absolute,
    "invert": _invert,
}
for _name, _function in _SPECIAL.items():
    setattr(_Symbol, f"__{_name}__", _function)

_SYNONYMS = {
    "subtract": "sub", "multiply": "mul", "div": "truediv", "divide": "truediv", "true_divide": "truediv",
    "floor_divide": "floordiv", "remainder": "mod", "bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor",
    "bitwise_not": "invert", "bitwise_left_shift": "lshift", "bitwise_right_shift": "rshift", "less": "lt",
    "less_equal": "le", "greater": "gt", "greater_equal": "ge", "not_equal": "ne", "negative": "neg", "absolute": "abs",
    **{name: name for name in ("add", "sub", "mul", "pow", "lt", "le", "gt", "ge", "eq", "ne", "neg", "abs")},
}  # fmt: skip
_CASTS = {
    "bool": torch.bool, "byte": torch.uint8, "char": torch.int8, "short": torch.int16, "int": torch.int32,
    "long": torch.int64, "float": torch.float32, "double": torch.float64,
}  # fmt: skip
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"__{name}__": function for name, function in _SPECIAL.items()},
    **{name: _SPECIAL[special] for name, special in _SYNONYMS.items()},
    **{name: functools.partial(_convert, dtype=dtype) for name, dtype in _CASTS.items()},
    "__getitem__": _index,
    "to": _to,
    "clone": functools.partial(_apply, Operation.CONVERT),
    "unsqueeze": _unsqueeze,
    "unbind": lambda x, dim=0: tuple(x),
    "new_full": _full,
    "new_ones": functools.partial(_full, fill_value=1),
    "new_zeros": functools.partial(_full, fill_value=0),
    "full_like": _full_like,
    "ones_like": functools.partial(_full_like, fill_value=1),
    "zeros_like": functools.partial(_full_like, fill_value=0),
    "logical_and": _logical(Operation.AND),
    "logical_or": _logical(Operation.OR),
    "logical_xor": _logical(Operation.XOR),
    "logical_not": lambda x: _invert(_convert(x, torch.bool)),
    "fmod": _remainder("trunc"),
    "square": functools.partial(_power, exponent=2),
    "floor": _floor,
    "ceil": lambda x: _negate(_floor(_negate(x))),
    "sqrt": _unary(Operation.SQRT),
    "exp": _unary(Operation.EXP),
    "log2": _unary(Operation.LOG2),
    "minimum": _binary(Operation.MINIMUM),
    "maximum": _binary(Operation.MAXIMUM),
    "min": _extreme(Operation.MINIMUM),
    "max": _extreme(Operation.MAXIMUM),
    "clamp": _clamp,
    "clip": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "where": _where,
    "all": _reduction(Operation.AND, _as_bool),
    "any": _reduction(Operation.OR, _as_bool),
    "amin": _reduction(Operation.MINIMUM, lambda dtype: dtype),
    "amax": _reduction(Operation.MAXIMUM, lambda dtype: dtype),
    "sum": _reduction(Operation.ADD, lambda dtype: dtype if dtype.is_floating_point else torch.int64),
}
_METHODS = {**_FUNCTIONS, "where": lambda x, condition, other: _where(condition, x, other)}
