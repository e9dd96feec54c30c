"""This package makes cards, comparisons and reports from stored results."""
