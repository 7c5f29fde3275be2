"""A short task, which the mock of the providers plays with a coding agent whose key has `MARK` in it.

The model reads two files at once, by their whole paths as models do, and then copies one of them.
"""

import json
import re
import shlex

from tests.run.session import Call, Reply, Session

MARK = "short-task"
PROMPT = "Copy the notes of this project"
ANSWER = "The notes are in copy.txt."
_FOLDER = re.compile(r"(?:Primary working directory: |<cwd>|Workspace Directories:\*\*\\n +- )(/[^<\\]*)")


def turns_with(tools, folder):
    notes, copy, plan = (f"{folder}/{name}.txt" for name in ("notes", "copy", "plan"))
    show, write = shlex.join(["cat", notes]) + " && pwd", shlex.join(["cp", notes, copy])
    if "Bash" in tools:
        calls = Call("Bash", {"command": show}), Call("Read", {"file_path": plan}), Call("Bash", {"command": write})
    elif "run_shell_command" in tools:
        shell = [Call("run_shell_command", {"command": command}) for command in (show, write)]
        calls = shell[0], Call("read_file", {"file_path": plan}), shell[1]
    else:
        commands = show, shlex.join(["cat", plan]), write
        calls = [Call("exec", f"text(await tools.exec_command({json.dumps({'cmd': one})}))") for one in commands]
    yield Reply(calls=tuple(calls[:2]))
    yield Reply(calls=(calls[2],))
    while True:
        yield Reply(ANSWER)


class Task(Session):
    def reply(self, tools, messages):
        if not tools:
            return Reply("Copy the notes")
        self.turns = self.turns or turns_with(tools, self.folder)
        return next(self.turns)

    def note(self, asked):
        if found := _FOLDER.search(json.dumps(asked)):
            self.folder = found[1]
