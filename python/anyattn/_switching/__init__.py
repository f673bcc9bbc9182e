"""Sends torch's scaled_dot_product_attention (SDPA) here: `settings` says which calls, and `hook` takes them."""
