"""Cards, comparisons and pages, made from stored results."""
