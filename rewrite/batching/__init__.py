"""`vmap`: a graph for one example becomes a graph for a batch. Start at `batch_graph`."""
