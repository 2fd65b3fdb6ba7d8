"""A strict provider that plays a model from a script, in each API, whole or streamed."""

import contextlib
import hashlib
import itertools
import json
import re
import threading
import uuid
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import bedrock

PRICING = {"prompt": "0.000003", "completion": "0.000015", "input_cache_read": "0.0000003"}


class Refusal(Exception):
    pass


@dataclass
class Usage:
    prompt: int
    cached: int
    output: int = 20
    bills_writes: bool = False

    def dollars(self):
        """At the prices that the provider lists, which are also Claude Sonnet's."""
        fresh = (self.prompt - self.cached) * (3.75 if self.bills_writes else 3)
        return (fresh + self.cached * 0.3 + self.output * 15) / 1e6


def text_of(content):
    if isinstance(content, list):
        return "".join(text_of(block.get("text") or block.get("content")) for block in content)
    return content if isinstance(content, str) else ""


def read(request):
    """The prompt as (kind, id, text): system, user, assistant, thinking, call or result."""
    if "contents" in request:
        return read_gemini(request)
    if "inferenceConfig" in request:
        return read_converse(request)
    prompt = [("system", "", text_of(request.get("system") or request.get("instructions")))]
    for item in request.get("messages") or request["input"]:
        kind, role, content = item.get("type", "message"), item.get("role"), item.get("content")
        if role == "tool" or kind.endswith("_output"):
            prompt.append(
                ("result", item.get("tool_call_id") or item["call_id"], text_of(content or item.get("output")))
            )
        elif kind.endswith("_call"):
            arguments = item["arguments"] if "arguments" in item else {"input": item["input"]}
            prompt.append(("call", item["call_id"], arguments if isinstance(arguments, str) else json.dumps(arguments)))
        elif kind != "message":
            prompt.append(("system", "", json.dumps(item)))
        else:
            for block in content if isinstance(content, list) else [{"type": "text", "text": content}] * bool(content):
                if block["type"] == "tool_use":
                    prompt.append(("call", block["id"], json.dumps(block["input"], sort_keys=True)))
                elif block["type"] == "tool_result":
                    prompt.append(("result", block["tool_use_id"], text_of(block.get("content"))))
                elif block["type"] == "thinking":
                    prompt.append(("thinking", block["signature"], ""))
                else:
                    prompt.append(("system" if role == "developer" else role, "", block.get("text", "")))
            prompt += [("call", call["id"], call["function"]["arguments"]) for call in item.get("tool_calls") or []]
    return prompt


def read_gemini(request):
    prompt = [("system", "", text_of(request.get("systemInstruction", {}).get("parts")))]
    for turn in request["contents"]:
        for part in turn["parts"]:
            if "type" in part:
                raise Refusal('Invalid JSON payload received. Unknown name "type".')
            if call := part.get("functionCall"):
                if "thoughtSignature" not in part:
                    raise Refusal("Function call is missing a thought_signature.")
                prompt.append(("call", call["name"], json.dumps(call["args"])))
            elif result := part.get("functionResponse"):
                prompt.append(("result", result["name"], "".join(map(str, result["response"].values()))))
            else:
                prompt.append(("assistant" if turn["role"] == "model" else "user", "", part["text"]))
    return prompt


def read_converse(request):
    prompt = [("system", "", text_of(request.get("system")))]
    for turn, role in zip(request["messages"], itertools.cycle(["user", "assistant"])):
        if turn["role"] != role or any(len(block) != 1 or block.get("text") == "" for block in turn["content"]):
            raise Refusal("A conversation must alternate between user and assistant, in blocks of one kind each.")
        for block in turn["content"]:
            if call := block.get("toolUse"):
                prompt.append(("call", call["toolUseId"], json.dumps(call["input"], sort_keys=True)))
            elif result := block.get("toolResult"):
                prompt.append(("result", result["toolUseId"], text_of(result["content"])))
            elif "cachePoint" not in block:
                prompt.append((role, "", block["text"]))
    return prompt


def has_tools(request):
    """Requests without are side jobs, such as titles. Codex's default model has them as its first item."""
    has_list = bool(request.get("tools") or request.get("toolConfig"))
    return has_list or request.get("input", [{}])[0].get("type") == "additional_tools"


def size(request):
    return (len(json.dumps(request.get("tools"))) + sum(len(text) + 16 for _, _, text in read(request))) // 4


def signature(prompt):
    """Thinking is bound to the conversation before it."""
    return hashlib.sha256(repr([part for part in prompt if part[0] not in ("thinking", "system")]).encode()).hexdigest()


def check(request, window):
    prompt, waiting = read(request), set()
    for index, (kind, key, text) in enumerate(prompt):
        if kind == "call":
            json.loads(text)
            waiting.add(key)
        elif kind == "result" and key in waiting:
            waiting.remove(key)
        elif kind == "result" or (kind == "user" and waiting):
            raise Refusal("Each call needs its result, directly after it.")
        elif kind == "thinking" and key != signature(prompt[:index]):
            raise Refusal("Invalid `signature` in `thinking` block. The block is bound to a different conversation.")
    if waiting or next(kind for kind, _, _ in prompt if kind != "system") != "user":
        raise Refusal("The user must open, and each call needs its result.")
    if json.dumps(request).count('"cache_control"') + json.dumps(request).count('"cachePoint"') > 4:
        raise Refusal("A maximum of 4 blocks with cache_control may be provided.")
    total = size(request) + (request.get("max_tokens") or request.get("max_output_tokens") or 0)
    if total > window:
        raise Refusal(f"This model's maximum context length is {window} tokens. However, you requested {total} tokens.")


def chat(request, text, call, usage):
    message = {"role": "assistant", "content": text}
    if call:
        function = {"name": call[1], "arguments": json.dumps(call[2])}
        message["tool_calls"] = [{"index": 0, "id": call[0], "type": "function", "function": function}]
    details = {"cached_tokens": usage.cached}
    usage = {"prompt_tokens": usage.prompt, "completion_tokens": usage.output, "prompt_tokens_details": details}
    usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"]
    head, reason = (
        {"id": f"chatcmpl-{uuid.uuid4()}", "created": 0, "model": request["model"]},
        "tool_calls" if call else "stop",
    )
    if not request.get("stream"):
        return head | {"choices": [{"index": 0, "message": message, "finish_reason": reason}], "usage": usage}
    choices = [[{"index": 0, "delta": message}], [{"index": 0, "delta": {}, "finish_reason": reason}]]
    return [*(head | {"choices": choice} for choice in choices), head | {"choices": [], "usage": usage}, "[DONE]"]


def messages(request, text, call, usage):
    thinking = {"type": "signature_delta", "signature": signature(read(request))}
    blocks = [
        ({"type": "thinking", "thinking": ""}, [{"type": "thinking_delta", "thinking": "Next."}, thinking]),
        ({"type": "text", "text": ""}, [{"type": "text_delta", "text": text}]),
    ]
    if call:
        arguments = {"type": "input_json_delta", "partial_json": json.dumps(call[2])}
        blocks.append(({"type": "tool_use", "id": call[0], "name": call[1], "input": {}}, [arguments]))
    fresh = "cache_creation_input_tokens" if usage.bills_writes else "input_tokens"
    counts = {fresh: usage.prompt - usage.cached, "cache_read_input_tokens": usage.cached}
    usage = {"input_tokens": 0, "output_tokens": usage.output} | counts
    message = {"id": f"msg_{thinking['signature']}", "type": "message", "role": "assistant", "content": []}
    events = [{"type": "message_start", "message": message | {"model": request["model"], "usage": usage}}]
    for index, (block, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    if not request.get("stream"):
        return events[0]["message"] | {"content": [{"type": "text", "text": text}], "stop_reason": "end_turn"}
    ending = {"type": "message_delta", "delta": {"stop_reason": "tool_use" if call else "end_turn"}, "usage": usage}
    return [*events, ending, {"type": "message_stop"}]


def responses(request, text, call, usage):
    items = [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}]
    if call and call[1] == "tool_search":
        items = [{"type": "tool_search_call", "call_id": call[0], "execution": "client", "arguments": call[2]}]
    elif call and isinstance(call[2], str):
        items = [{"type": "custom_tool_call", "call_id": call[0], "name": call[1], "input": call[2]}]
    elif call:
        namespace, _, name = call[1].rpartition(".")
        items = [{"type": "function_call", "call_id": call[0], "name": name, "arguments": json.dumps(call[2])}]
        items[0] |= {"namespace": namespace} if namespace else {}
    elif request["input"][-1].get("type") == "compaction_trigger":
        items = [{"type": "compaction", "encrypted_content": text}]
    totals = {"input_tokens": usage.prompt, "output_tokens": usage.output, "total_tokens": usage.prompt + usage.output}
    done = {"id": "r", "usage": totals | {"input_tokens_details": {"cached_tokens": usage.cached}}}
    events = [{"type": "response.output_item.done", "item": item} for item in items]
    return [
        {"type": "response.created", "response": {"id": "r"}},
        *events,
        {"type": "response.completed", "response": done},
    ]


def gemini(request, text, call, usage):
    parts = [{"text": text}]
    if call:
        parts.append({"functionCall": {"name": call[1], "args": call[2]}, "thoughtSignature": "c2ln"})
    counts = {"promptTokenCount": usage.prompt, "cachedContentTokenCount": usage.cached}
    counts["candidatesTokenCount"] = usage.output
    candidate = {"content": {"role": "model", "parts": parts}, "finishReason": "STOP", "index": 0}
    return [{"candidates": [candidate], "usageMetadata": counts}]


def ollama(request, text, _call, usage):
    line = {"model": request["model"], "message": {"role": "assistant", "content": text}, "done": False}
    counts = {"prompt_eval_count": usage.prompt, "eval_count": usage.output}
    return [line, line | {"message": {"role": "assistant", "content": ""}, "done": True} | counts]


def converse(request, text, call, usage):
    counts = {"inputTokens": usage.prompt - usage.cached, "cacheReadInputTokens": usage.cached}
    counts |= {"outputTokens": usage.output, "totalTokens": usage.prompt + usage.output}
    stop, figures = {"stopReason": "tool_use" if call else "end_turn"}, {"usage": counts, "metrics": {"latencyMs": 1}}
    if not request["stream"]:
        use = [{"toolUse": {"toolUseId": call[0], "name": call[1], "input": call[2]}}] if call else []
        return {"output": {"message": {"role": "assistant", "content": [{"text": text}, *use]}}} | stop | figures
    events = [("messageStart", {"role": "assistant"})]
    events += [("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": text}})]
    events += [("contentBlockStop", {"contentBlockIndex": 0})]
    if call:
        second = {"contentBlockIndex": 1}
        events += [("contentBlockStart", second | {"start": {"toolUse": {"toolUseId": call[0], "name": call[1]}}})]
        events += [("contentBlockDelta", second | {"delta": {"toolUse": {"input": json.dumps(call[2])}}})]
        events += [("contentBlockStop", second)]
    return [*events, ("messageStop", stop), ("metadata", figures)]


class Provider(ThreadingHTTPServer):
    """`script(request)` gives the model's text and its call, (id, name, arguments) or None."""

    def __init__(self, window, script=lambda _: ("ok", None)):
        super().__init__(("127.0.0.1", 0), Handler)
        self.window, self.script, self.accepted, self.refused, self.bills = window, script, [], [], []
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()

    def check(self, request):
        check(request, self.window)

    def cached(self, request):
        prompt = read(request)
        return max((size(old) for old in self.accepted[-8:] if read(old) == prompt[: len(read(old))]), default=0)

    def bill(self, prompt, cached, _text):
        return Usage(prompt, cached)

    def answer(self, request, write):
        """Raises a `Refusal`, or else bills the request and returns what `write` makes of the script's next step."""
        try:
            self.check(request)
        except Refusal as refusal:
            self.refused.append(str(refusal))
            raise
        cached = min(size(request), self.cached(request))
        self.accepted.append(request)
        text, call = self.script(request)
        self.bills.append(self.bill(size(request), cached, text))
        return write(request, text, call, self.bills[-1])

    def dollars(self):
        return sum(usage.dollars() for usage in self.bills)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        listing = {"data": [{"id": "m", "context_length": self.server.window, "pricing": PRICING}]}
        listing["data"].append(listing["data"][0] | {"id": "gpt-5.5"})
        if self.path.startswith("/v1beta/models"):
            names = ["models/gemini-2.5-pro", "models/m"]
            return self.reply(200, {"models": [{"name": it, "inputTokenLimit": self.server.window} for it in names]})
        return self.reply(*((200, listing) if self.path.startswith("/v1/models") else (404, {})))

    def do_POST(self):
        provider, body = self.server, self.rfile.read(int(self.headers["content-length"]))
        request, path = json.loads(body), self.path.split("?")[0]
        writers = {"completions": chat, "messages": messages, "responses": responses, "chat": ollama}
        write = writers.get(path.split("/")[-1])
        if path.endswith(":streamGenerateContent"):
            write = gemini
        if in_cloud := re.search(r"/models?/(.+)(/invoke-with-response-stream|:streamRawPredict)$", path):
            if "model" in request or "anthropic_version" not in request:
                return self.reply(400, {"message": "The model is in the path, and the version in the body."})
            request["model"], request["stream"], write = in_cloud[1], True, messages
        if path.endswith(("/converse", "/converse-stream")):
            request["stream"], write = path.endswith("-stream"), converse
        if path.startswith("/model/") and not bedrock.is_signed("POST", self.path, self.headers, body):
            return self.reply(403, {"message": "The request signature does not match."})
        if path.endswith(("/invoke", ":rawPredict")):
            # Claude Code tries which models the account has.
            return self.reply(200, {"type": "message", "content": [], "usage": {"input_tokens": 8, "output_tokens": 1}})
        if path.endswith(":generateContent"):
            # Gemini CLI asks a small model whether the agent is in a loop.
            return self.reply(200, gemini(request, '{"unproductive_state_confidence": 0}', None, Usage(8, 0))[0])
        if not write:
            return self.reply(404, {})
        try:
            return self.reply(200, provider.answer(request, write))
        except Refusal as refusal:
            error = {"type": "invalid_request_error", "message": str(refusal)}
            return self.reply(400, {"type": "error", "error": error})

    def reply(self, status, answer):
        def event(data):
            name = f"event: {data['type']}\n" if isinstance(data, dict) and "type" in data else ""
            return f"{name}data: {data if isinstance(data, str) else json.dumps(data)}\n\n"

        is_stream = isinstance(answer, list)
        if is_stream and self.path.startswith("/model/"):
            kind, body = "application/vnd.amazon.eventstream", b"".join(map(bedrock.frame, answer))
        elif is_stream and self.path == "/api/chat":
            kind, body = "application/x-ndjson", "".join(json.dumps(line) + "\n" for line in answer).encode()
        elif is_stream:
            kind, body = "text/event-stream", "".join(map(event, answer)).encode()
        else:
            kind, body = "application/json", json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(body)))
        with contextlib.suppress(OSError):
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass
