"""The registry, models.toml: it is read into frozen values, and edited with its comments kept."""
