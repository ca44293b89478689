"""Rows that can be read in any order."""
