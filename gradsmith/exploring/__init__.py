"""Looking inside a compilation: its report, its e-graphs, its progress, and where a NaN began."""
