from anyattn._imports import require_torch

require_torch()
