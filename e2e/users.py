"""Plays the person at a real harness, through the protocol that editors use to show its questions."""

import contextlib
import itertools
import json
import subprocess
import threading

PATIENCE = 400


class Harness:
    """A harness that reads and prints JSON lines."""

    def __init__(self, process):
        self.process = process

    def send(self, message):
        self.process.stdin.write(json.dumps(message) + "\n")
        self.process.stdin.flush()

    def __iter__(self):
        yield from map(json.loads, self.process.stdout)
        raise AssertionError("the harness ended early")


@contextlib.contextmanager
def started(command, folder):
    pipe = subprocess.PIPE
    with subprocess.Popen(command, cwd=folder, stdin=pipe, stdout=pipe, text=True) as process:
        deadline = threading.Timer(PATIENCE, process.kill)
        deadline.start()
        try:
            yield Harness(process)
            process.stdin.close()
            process.stdout.read()
            assert process.wait() == 0
        finally:
            deadline.cancel()
            process.kill()


CLAUDE_CODE = ["claude", "-p", "--input-format", "stream-json", "--output-format", "stream-json", "--verbose"]
CLAUDE_CODE += ["--permission-prompt-tool", "stdio"]


def at_claude_code(harness, messages, answer, refused):
    """Types each message in turn, gives `answer` to any question, and stops the command `refused`."""
    for text in messages:
        harness.send({"type": "user", "message": {"role": "user", "content": text}})
        for event in itertools.takewhile(lambda event: event["type"] != "result", harness):
            if event["type"] != "control_request":
                continue
            arguments = event["request"]["input"]
            decision = {"behavior": "allow", "updatedInput": arguments}
            if arguments.get("command") == refused:
                decision = {"behavior": "deny", "message": "", "interrupt": True}
            elif "questions" in arguments:
                arguments["answers"] = {asked["question"]: answer for asked in arguments["questions"]}
            response = {"subtype": "success", "request_id": event["request_id"], "response": decision}
            harness.send({"type": "control_response", "response": response})


def at_codex(harness, messages, answer, refused):
    """The same, for `codex app-server`."""
    ids = itertools.count(1)

    def call(method, parameters):
        own = next(ids)
        harness.send({"id": own, "method": method, "params": parameters})
        reply = next(event for event in harness if event.get("id") == own and "method" not in event)
        assert "result" in reply, reply
        return reply["result"]

    call(
        "initialize", {"clientInfo": {"name": "codex_test", "version": "1"}, "capabilities": {"experimentalApi": True}}
    )
    harness.send({"method": "initialized"})
    thread = call("thread/start", {"approvalPolicy": "untrusted", "sandbox": "danger-full-access"})["thread"]["id"]
    for text in messages:
        call("turn/start", {"threadId": thread, "input": [{"type": "text", "text": text}]})
        for event in itertools.takewhile(lambda event: event.get("method") != "turn/completed", harness):
            if "id" not in event:
                continue
            asked = event["params"]
            if "questions" in asked:
                result = {"answers": {question["id"]: {"answers": [answer]} for question in asked["questions"]}}
            else:
                result = {"decision": "decline" if refused in asked["command"] else "accept"}
            harness.send({"id": event["id"], "result": result})
