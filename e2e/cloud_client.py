"""Holds a long conversation through the cloud SDK that its argument names, at the endpoint in the environment."""

import sys

import anthropic
import openai


def ask(kind, messages):
    if kind == "AzureOpenAI":
        client = openai.AzureOpenAI(api_key="dummy", api_version="2024-10-21")
        return client.chat.completions.create(model="m", messages=messages, max_tokens=50).choices[0].message.content
    on_vertex = {"region": "us-east5", "project_id": "p", "access_token": "dummy"}
    client = anthropic.AnthropicVertex(**on_vertex) if kind == "AnthropicVertex" else anthropic.AnthropicBedrock()
    events = client.messages.create(model="m", messages=messages, max_tokens=50, stream=True)
    return "".join(getattr(event.delta, "text", "") for event in events if event.type == "content_block_delta")


history = []
for number in range(12):
    history.append({"role": "user", "content": f"Question {number}?"})
    assert ask(sys.argv[1], history) == "ok"
    history.append({"role": "assistant", "content": f"Answer {number}. " * 200})
