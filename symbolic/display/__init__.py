"""Graphs as mathematics and as pictures. Every name that a user chose is escaped on the way."""
