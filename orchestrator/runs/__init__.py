"""What is stored between commands: where it lies, its format, and the locks that guard it."""
