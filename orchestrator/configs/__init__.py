"""Other tools' configurations, which are read into entries and written from them. Nothing here runs what it reads."""
