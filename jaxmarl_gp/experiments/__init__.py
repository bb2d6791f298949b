"""Configuration by name, and sweeps."""
