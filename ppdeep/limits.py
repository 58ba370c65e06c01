"""Limits that both the readers of data and the layers hold to."""

MOST_CATEGORIES = 1000
