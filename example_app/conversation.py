"""A route that holds a two-step conversation with the engine, through the official SDK.

Each step shows on the dashboard twice: as this service's outbound call, and as the engine's inbound request. Its
tokens and cost are on one of the two.
"""

import secrets

import openai
from openai.types.chat import ChatCompletionMessageParam
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from asgi_recorder import Recorder
from example_app.calling import own_url, recorded_client

FOLLOW_UP = "Now say that in as few words as you can."
MAX_QUESTION_BYTES = 2000


def conversation_route(recorder: Recorder) -> Route:
    async def ask(request: Request) -> Response:
        """The body is the question."""
        body = b""
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_QUESTION_BYTES:
                return JSONResponse({"error": f"A question can have at most {MAX_QUESTION_BYTES} bytes."}, 413)
        if not body.strip():
            return JSONResponse({"error": "Send the question as the request body."}, 400)

        correlation_id = secrets.token_hex(8)
        client = recorded_client(recorder, own_url(request).join("/v1"), {"X-Correlation-ID": correlation_id})
        messages: list[ChatCompletionMessageParam] = []
        try:
            async with client:
                model = (await client.models.list()).data[0].id
                for question in (body.decode("utf-8", "replace"), FOLLOW_UP):
                    messages.append({"role": "user", "content": question})
                    stream = await client.chat.completions.create(
                        model=model,
                        messages=messages,
                        max_tokens=64,
                        stream=True,
                        stream_options={"include_usage": True},
                    )
                    words = [choice.delta.content or "" async for chunk in stream for choice in chunk.choices]
                    messages.append({"role": "assistant", "content": "".join(words)})
        except openai.APIError as error:
            return JSONResponse({"error": error.message}, 502)
        return JSONResponse({"correlation_id": correlation_id, "messages": messages})

    return Route("/ask", ask, methods=["POST"])
