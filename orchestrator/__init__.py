"""Does this model, on this pinned engine, with these flags, fit this box and serve correctly?"""
