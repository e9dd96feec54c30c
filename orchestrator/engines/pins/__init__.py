"""Engines that are installed by pin into the user's cache: from git, a package, an archive or a container image."""
