"""Replacing forms that overflow or cancel by accurate ones. Start at `stable_forms`."""
