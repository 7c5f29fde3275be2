"""OpenAI's Realtime API, at Azure too. Each of its responses is recorded as one of the Responses API."""
