"""Runs that load one entry many times: a trial of its variants, and a bisection of its engine's builds."""
