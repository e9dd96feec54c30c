"""The verbs. Each imports what is heavy only when it runs, so that --help and list stay quick."""
