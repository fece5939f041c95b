"""Experiments on live traffic: variant assignment, A/B analysis and self-consistency."""
