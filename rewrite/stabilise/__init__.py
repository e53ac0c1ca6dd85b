"""Replacing forms that overflow or cancel by accurate ones, before differentiation."""
