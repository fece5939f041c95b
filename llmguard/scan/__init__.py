"""Checks a file of logged answers for hallucinations."""
