"""Which tool results are marked as failed, in each API."""

import json

import pytest

from tests.records.test_turns import parts, turns

FAILED = [
    "Error: no such city",
    "\nError: ValueError('no such city')\n Please fix your mistakes.",
    "Error: 404 Not Found",
    "ERROR: no such city\n",
    "requests.exceptions.ConnectionError: refused",
    "TypeError: city is not a function\n    at main.js:1:7",
    "Error fetching the weather: timed out",
    'Traceback (most recent call last):\n  File "a.py", line 1\nKeyError: 1',
    "{'error': 'no such city'}",
    '{"error": "no such city"}',
    '{"error": {"code": 404, "message": "no such city"}}',
    '{"content": [{"type": "text", "text": "no"}], "isError": true}',
    '{"status": "error"}',
    '{"success": false}',
    '{"stdout": "", "returncode": -9}',
    '{"output": "", "metadata": {"exit_code": 1}}',
    '{"result": "Error: no such city"}',
    "Error executing tool 'weather' with kwargs {} with error:\n no\n Please fix the error and try again.",
    "Tool 'weather' failed after 3 attempts with KeyError: 1. Please try again.",
    "Tool execution error",
    "\nI encountered an error while trying to use the tool. This was the error: no",
    "Encountered error: no",
    "MCP error -32602: no",
    "Tool 'weather' not found.",
    "An error occurred while running the tool.",
    "Tool 'weather' timed out after 5 seconds.",
    "Model tried to call unavailable tool 'weather'. No tools are available.",
    "Invalid input for tool weather: no",
    "The arguments provided to the tool are invalid: no",
    '<task id="ses_1" state="error">\n<task_error>\nno\n</task_error>\n</task>',
    "so far\n\n<shell_metadata>\nshell tool terminated command after exceeding timeout 5 ms.\n</shell_metadata>",
    "<tool_use_error>File does not exist.</tool_use_error>",
    "Exit code 3\nno rule for all",
    "Exit code: 3\nWall time: 0 seconds\nOutput:\n",
    "Chunk ID: 1a\nWall time: 0.1 seconds\nProcess exited with code 3\nOutput:\n",
    "Script failed\nWall time 0.0 seconds\nOutput:\n",
    "apply_patch verification failed: no",
    "long\n" * 9000 + "\nFix the errors and try again.",
    "<untrusted_context>\nOutput: no\nExit Code: 3\nProcess Group PGID: 7\n</untrusted_context>",
]
FINE = [
    "",
    "0 errors, 2 warnings",
    "Error handling in Rust",
    "Error handling in Rust: a guide",
    "Errors: 0",
    "Error: none",
    "Error: 0.02\nEstimate: 3.14",
    "MeanSquaredError: 1.5e-3",
    "Error: disk full\nError: disk still full",
    "ERROR: disk full\nINFO: cleaned",
    "TypeError: x is not a function - Stack Overflow\nAsked in 2019",
    "app.log:12:Error: disk full",
    "The log says:\nTraceback (most recent call last):",
    '1\t{"error": "in a file"}',
    '{"error": null}',
    '{"error": ""}',
    '{"error": false}',
    '{"error": {"code": 0, "message": "fine"}}',
    '{"estimate": 3.14, "error": 0.02}',
    '{"errors": 0, "message": "Error: in a field"}',
    '{"job": {"error": "out of memory"}}',
    '[{"error": "the first of many rows"}]',
    '{"order": 7, "status": "failed"}',
    '{"success": true, "error": "a warning"}',
    '{"isError": false, "error": "a warning"}',
    '{"exit_code": 0, "error": "what it wrote to stderr"}',
    '{"path": "a.log", "content": "Error: disk full"}',
    "{'error': None}",
    "Exit code 0",
    "Chunk ID: 1a\nWall time: 0.1 seconds\nProcess exited with code 0\nOutput:\nProcess exited with code 3\n",
    "Output: Exit Code: 3\nProcess Group PGID: 7",
    '{"a":' * 5000,
]


def chat(texts):
    return {"messages": [{"role": "tool", "tool_call_id": "1", "content": text} for text in texts]}


def user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


def items(kind):
    return lambda texts: {"input": [{"type": kind, "status": "completed", "output": text} for text in texts]}


def gemini(*responses):
    return {"contents": [{"role": "user", "parts": [{"functionResponse": {"response": one}} for one in responses]}]}


CONVERSE, GENERATE = "/model/m/converse", "/v1beta/models/m:generateContent"
FORMATS = {
    "chat": ("/v1/chat/completions", chat),
    "ollama": ("/api/chat", lambda texts: chat(texts) | {"model": "m", "options": {}}),
    "function": ("/v1/responses", items("function_call_output")),
    "custom": ("/v1/responses", items("custom_tool_call_output")),
    "local shell": ("/v1/responses", items("local_shell_call_output")),
    "mcp": ("/v1/responses", items("mcp_call")),
    "messages": ("/v1/messages", lambda texts: user(*({"type": "tool_result", "content": text} for text in texts))),
    "bedrock": (CONVERSE, lambda texts: user(*({"toolResult": {"content": [{"text": text}]}} for text in texts))),
    "gemini": (GENERATE, lambda texts: gemini(*({"output": text} for text in texts))),
}


async def marks(path, request):
    return [part["is_error"] for part in parts(await turns(request, path=path, include=[path]), "tool_result")]


@pytest.mark.parametrize("name", FORMATS)
async def test_a_result_that_shows_a_failure_is_marked_and_one_that_mentions_errors_is_not(name):
    path, request = FORMATS[name]
    found = await marks(path, request(FAILED + FINE))
    assert [text for text, is_marked in zip(FAILED + FINE, found, strict=True) if is_marked] == FAILED


@pytest.mark.parametrize("failed", [True, False])
async def test_the_apis_own_flag_decides(failed):
    text = "It is sunny" if failed else "Error: a line of a file"
    status, outcome = ("failed", "OUTCOME_FAILED") if failed else ("completed", "OUTCOME_OK")
    ran = {"type": "bash_code_execution_result", "stdout": text, "return_code": int(failed)}
    command = {"stdout": text, "outcome": {"type": "exit", "exit_code": int(failed)}}
    for path, request in [
        ("/v1/chat/completions", {"messages": [{"role": "tool", "content": text, "is_error": failed}]}),
        ("/v1/messages", user({"type": "tool_result", "content": text, "is_error": failed})),
        ("/v1/messages", user({"type": "mcp_tool_result", "content": text, "is_error": failed})),
        ("/v1/messages", user({"type": "bash_code_execution_tool_result", "content": ran})),
        ("/v1/responses", {"input": [{"type": "apply_patch_call_output", "output": text, "status": status}]}),
        ("/v1/responses", {"input": [{"type": "shell_call_output", "output": [command]}]}),
        (CONVERSE, user({"toolResult": {"content": [{"text": text}], "status": "error" if failed else "success"}})),
        (GENERATE, {"contents": [{"parts": [{"codeExecutionResult": {"outcome": outcome, "output": text}}]}]}),
    ]:
        assert await marks(path, request) == [failed], request


async def test_results_that_are_objects_and_tools_that_the_provider_ran():
    assert await marks(GENERATE, gemini({"error": "no"}, {"status": "error"}, {"error": None})) == [True, True, False]
    results = [{"toolResult": {"content": [{"json": {"success": success}}]}} for success in (False, True)]
    assert await marks(CONVERSE, user(*results)) == [True, False]
    search = {"type": "web_search_tool_result", "content": {"type": "web_search_tool_result_error"}}
    assert await marks("/v1/messages", user(search)) == [True]
    logs = [{"type": "logs", "logs": "-" * 75 + "\nKeyError     Traceback (most recent call last)\n"}]
    ran = [
        {"type": "code_interpreter_call", "status": "completed", "outputs": logs},
        {"type": "computer_call_output", "status": "failed", "output": {"type": "computer_screenshot"}},
        {"type": "computer_call_output", "status": "completed", "output": {"type": "computer_screenshot"}},
    ]
    assert await marks("/v1/responses", {"input": ran}) == [True, True, False]


async def test_a_script_of_codex_fails_with_its_command_but_not_with_what_else_it_prints():
    def script(printed):
        texts = ["Script completed\nWall time 0.1 seconds\nOutput:\n", json.dumps(printed)]
        return {"type": "custom_tool_call_output", "output": [{"type": "input_text", "text": text} for text in texts]}

    printed = [{"chunk_id": "1a", "exit_code": 3}, {"chunk_id": "1a", "exit_code": 0}, {"error": "in a file"}]
    assert await marks("/v1/responses", {"input": list(map(script, printed))}) == [True, False, False]
