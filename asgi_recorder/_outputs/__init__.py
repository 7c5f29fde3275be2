"""What leaves the process: callbacks, a history file, Prometheus and OpenTelemetry. Each is one keyword."""
