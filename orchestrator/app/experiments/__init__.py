"""Trials and bisections. They choose which loads to make, and the runner makes them."""
