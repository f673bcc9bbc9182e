"""The attention operator on torch tensors. The names here are those that `distributed` builds on."""

from anyattn._attention.arguments import check_tensor, first_call
from anyattn._attention.call import Call, Options
from anyattn._attention.layout import compact, empty_in_order
from anyattn._attention.lse import add_to_lse, is_bias, public_lse
from anyattn._attention.merge import merge_parts
from anyattn._attention.passes import backward, forward
from anyattn._attention.passes import explain as plan
from anyattn._attention.sliced import scale_of
from anyattn._native import PADDING_BIAS
from anyattn._torch.private import has_storage

__all__ = [
    "PADDING_BIAS", "Call", "Options", "add_to_lse", "backward", "check_tensor", "compact", "empty_in_order",
    "first_call", "forward", "has_storage", "is_bias", "merge_parts", "plan", "public_lse", "scale_of",
]  # fmt: skip
