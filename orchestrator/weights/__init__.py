"""Hub and local model files: finding, reading, downloading and converting them."""
