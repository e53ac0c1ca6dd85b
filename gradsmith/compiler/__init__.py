"""From a call to running code. Start at `pipeline.compile_call`, which shows every stage.

`dispatch` finds the compilation for a call in the `cache`, or has one made. `entry` writes the
quick test that lets later calls skip all that, and `export` the module that `save()` writes.
"""
