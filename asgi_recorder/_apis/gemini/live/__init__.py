"""Gemini Live, at Vertex too. Each of its turns is recorded as a call of `streamGenerateContent`."""
