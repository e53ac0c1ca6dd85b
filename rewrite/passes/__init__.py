"""Passes from graph to graph, which run outside the e-graph. `pass_list` names them, in order."""
