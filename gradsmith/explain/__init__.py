"""Looking inside a graph or a compilation: reports, pictures and formulas."""
