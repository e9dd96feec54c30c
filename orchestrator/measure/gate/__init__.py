"""Rows and server facts, judged: is this healthy server also right?"""
