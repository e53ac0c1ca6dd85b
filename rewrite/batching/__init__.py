"""The pass behind `vmap`: a graph for one example becomes a graph for a batch."""
