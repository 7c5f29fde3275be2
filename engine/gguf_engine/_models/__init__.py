"""Finding, configuring, loading and unloading models."""
