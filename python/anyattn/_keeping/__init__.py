"""`keep_attention`: attention is not computed again in a checkpoint's recomputation."""
