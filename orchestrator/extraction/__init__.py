"""Filings, turned into questions and scored answers."""
