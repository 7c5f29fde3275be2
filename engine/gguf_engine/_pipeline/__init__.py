"""The four stages of a request: prepare, build, dispatch, respond."""
