"""The ops, one record each."""
