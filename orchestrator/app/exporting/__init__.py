"""export: the entries that have passed the gate, as a router's configuration."""
