"""models.toml, read into frozen values and edited with its comments kept."""
