"""Offline evaluation: golden sets, release gates and the regression gate."""
