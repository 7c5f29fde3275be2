"""Makes the record of what was captured: bodies, credentials, headers and outcome. No I/O."""
