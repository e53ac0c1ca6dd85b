"""Building graphs by running Python on tensors."""
