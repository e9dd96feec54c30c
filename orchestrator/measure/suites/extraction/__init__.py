"""The 10-K extraction: figures to be read out of annual reports."""
