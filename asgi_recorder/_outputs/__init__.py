"""What leaves the process: callbacks, a JSONL file, Prometheus and OpenTelemetry. Each is one keyword."""
