"""Rendering the loop IR as LLVM IR, with explicit vectors."""
