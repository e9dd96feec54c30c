"""The command line. It parses flags, calls `app` and shows the result, and is the only code that prints or exits."""
