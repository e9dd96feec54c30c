"""The gate judges whether a server that is up also serves correctly.

`interview` asks the questions and gathers the Evidence, `checks` lists the checks that judge it, and `result` holds
what they conclude. The other modules hold the checks themselves.
"""
