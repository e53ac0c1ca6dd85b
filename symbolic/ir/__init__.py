"""The intermediate representation: types, ops, nodes and graphs. It knows no `Tensor`."""
