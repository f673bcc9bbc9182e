"""Checks a call on each rank and shares the outcome, so that all ranks go ahead or all raise."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from anyattn._attention import Call, check_tensor, compact, first_call, plan

_ERRORS = {error.__name__: error for error in (TypeError, ValueError, NotImplementedError)}


class Lengths(NamedTuple):
    """Every rank's number of tokens, by rank in the ring and then in the Ulysses group."""

    queries: list[list[int]]
    keys: list[list[int]]


def agree(
    ring: dist.ProcessGroup | None, ulysses: dist.ProcessGroup | None, *arguments: Any, **options: Any
) -> tuple[Call, Lengths]:
    """Takes the arguments of `anyattn.attention`. In the call that it gives, a mask is (batch, heads, 1, keys)."""
    note: dict[str, Any] = {"rank": dist.get_rank()}
    try:
        call = _read(*arguments, **options)
        if ring is not None:
            _check_ring(call)
    except Exception as error:
        _share(note | {"error": (type(error).__name__, str(error))}, ring, ulysses)
        raise
    note |= {"queries": call.query.shape[2], "keys": call.key.shape[2], "shared": _describe(call)}
    rows = _share(note, ring, ulysses)
    _compare([note for row in rows for note in row])
    if ring is not None and ulysses is not None:
        _check_grid([[note["rank"] for note in row] for row in rows], ring, ulysses)
    return call, Lengths(*([[note[name] for note in row] for row in rows] for name in Lengths._fields))


def _read(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *arguments: Any, **options: Any) -> Call:
    for name, tensor in {"query": query, "key": key, "value": value}.items():
        _check_plain(name, tensor)
        if tensor.ndim != 4:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be (batch, heads, tokens, head size)")
    if mask is not None:
        _check_plain("attn_mask", mask)
        if mask.ndim > 1 and compact(mask).shape[-2] != 1:
            raise NotImplementedError(
                f"attn_mask has shape {tuple(mask.shape)}, but across ranks it must be the same for all queries"
            )
        if mask.ndim > 0 and mask.shape[-1] not in (1, key.shape[2]):
            raise ValueError(f"attn_mask has shape {tuple(mask.shape)}; it must cover this rank's {key.shape[2]} keys")
    call = first_call(query, key, value, mask, *arguments, **options, return_lse=True)
    plan(_with_tokens(call))
    if call.options.dropout:
        raise NotImplementedError(f"dropout_p is {call.options.dropout}, but there is no dropout across ranks")
    if call.mask is None:
        return call
    mask = compact(call.mask)
    if call.options.mask_gradient and mask.dtype.itemsize < 4:
        mask = mask.float()  # its gradient is summed over the heads
    return call._replace(mask=mask.expand(*call.query.shape[:2], 1, call.key.shape[2]))


def _check_plain(name: str, tensor: object) -> None:
    check_tensor(name, tensor)
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a plain tensor that holds this rank's part")


def _with_tokens(call: Call) -> Call:
    """A shard may be empty, which a named back end would refuse."""

    def filled(tensor: Tensor) -> Tensor:
        return tensor.new_empty([size if size or axis < 2 else 1 for axis, size in enumerate(tensor.shape)])

    query, key, value, mask = call[:4]
    if query.shape[2] == 0:
        query = filled(query)
    if key.shape[2] == value.shape[2] == 0:
        key, value = filled(key), filled(value)
    return Call(query, key, value, filled(mask) if mask is not None and mask.numel() == 0 else mask, *call[4:])


def _check_ring(call: Call) -> None:
    refused = {
        "is_causal": call.options.is_causal,
        "window": max(call.options.window_left, call.options.window_right) >= 0,
        "float64": call.query.dtype == torch.float64,
    }
    for name, given in refused.items():
        if given:
            raise NotImplementedError(f"a ring does not take {name}; use Ulysses alone")


def _describe(call: Call) -> dict[str, Any]:
    """All that must be the same on every rank."""
    query, key, value, mask, *_, options = call
    return {
        "batch size": query.shape[0],
        "heads of query and key": [query.shape[1], key.shape[1]],
        "head sizes of key and value": [key.shape[3], value.shape[3]],
        "dtype": str(query.dtype),
        "device type": query.device.type,
        "attn_mask": None if mask is None else str(mask.dtype),
        "need for gradients": options.needs_backward,
        "need for the mask's gradient": options.mask_gradient,
        "deterministic": bool(options.deterministic),
        "precision": options.precision or "exact",
        "window": [options.window_left, options.window_right],
    } | {name: getattr(options, name) for name in ("is_causal", "centre_keys", "scale", "softcap", "backend")}


def _share(note: dict[str, Any], ring: dist.ProcessGroup | None, ulysses: dist.ProcessGroup | None) -> list[list[Any]]:
    """Every rank's note, in the order of `Lengths`. A group that has gloo shares them without waiting for a GPU."""
    shared: Any = note
    for group in ulysses, ring:
        own, shared = shared, [shared] * (1 if group is None else group.size())
        if group is not None:
            dist.all_gather_object(shared, own, group)
    return list(shared)


def _compare(notes: list[dict[str, Any]]) -> None:
    for note in notes:
        if "error" in note:
            kind, message = note["error"]
            raise _ERRORS.get(kind, RuntimeError)(f"on rank {note['rank']}: {message}")
    first, *others = notes
    for note in others:
        for name, value in first["shared"].items():
            if note["shared"][name] != value:
                raise ValueError(
                    f"the ranks differ in {name}: rank {first['rank']} has {value}, "
                    f"and rank {note['rank']} has {note['shared'][name]}"
                )


def _check_grid(rows: list[list[int]], ring: dist.ProcessGroup, ulysses: dist.ProcessGroup) -> None:
    """The ranks of a ring must hold the same heads, and different tokens."""
    members = dist.get_process_group_ranks(ring)
    if [row[ulysses.rank()] for row in rows] != members:
        raise ValueError(
            f"ring and ulysses must be the two axes of one mesh, but the ring {members} has the Ulysses groups {rows}"
        )
