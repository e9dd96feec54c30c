"""Other tools' configurations: read into entries, and written from them. Nothing here runs what it reads."""
