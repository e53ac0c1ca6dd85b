"""From a call to running code: the wrapper, its cache, the pipeline and saved modules."""
