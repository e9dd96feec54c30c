"""The command line: parses, calls, renders. The only code that prints or exits."""
