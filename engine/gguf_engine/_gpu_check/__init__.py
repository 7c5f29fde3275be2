"""`gguf-engine check-gpu`: shows that offload works on this machine, and how fast it is."""
