"""Plain functions that are copied into generated modules, so they use nothing else of ours."""
