"""Holds a long conversation through the cloud SDK that its argument names, at the endpoint in the environment."""

import sys

import anthropic
import ollama
import openai
from google import genai


def ask(kind, messages):
    if kind == "AzureOpenAI":
        client = openai.AzureOpenAI(api_key="dummy", api_version="2024-10-21")
        return client.chat.completions.create(model="m", messages=messages, max_tokens=50).choices[0].message.content
    if kind == "ollama":
        return "".join(part.message.content for part in ollama.chat("m", messages, stream=True))
    if kind == "google-genai":
        roles = {"user": "user", "assistant": "model"}
        contents = [{"role": roles[turn["role"]], "parts": [{"text": turn["content"]}]} for turn in messages]
        with genai.Client() as client:
            return "".join(part.text for part in client.models.generate_content_stream(model="m", contents=contents))
    on_vertex = {"region": "us-east5", "project_id": "p", "access_token": "dummy"}
    client = anthropic.AnthropicVertex(**on_vertex) if kind == "AnthropicVertex" else anthropic.AnthropicBedrock()
    events = client.messages.create(model="m", messages=messages, max_tokens=50, stream=True)
    return "".join(getattr(event.delta, "text", "") for event in events if event.type == "content_block_delta")


history = []
for number in range(12):
    history.append({"role": "user", "content": f"Question {number}?"})
    assert ask(sys.argv[1], history) == "ok"
    history.append({"role": "assistant", "content": f"Answer {number}. " * 200})
