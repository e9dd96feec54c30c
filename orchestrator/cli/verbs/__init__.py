"""One module for each verb, with its options, its call into `app` and its own view.

A module's function of the same name is the verb. Its docstring is the verb's help, and it returns the exit code.
Everything beneath `cli` that is slow to import is imported inside a function, so that `--help` stays quick.

A name for which Python has a use ends in an underscore, as in `list_`. Options that several verbs share are in
`cli.options`, and the view of a run, which `runs` shows again, is in `cli.results`.
"""
