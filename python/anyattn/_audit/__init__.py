"""`audit`: what each precision would do to the attention calls of a model."""
