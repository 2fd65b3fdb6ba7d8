"""A real model behind a real llama-server."""

import contextlib
import json
import random
import re

import openai
import pytest
from support import TOOLS, fetch, free_port, pleat, pleat_json, running

WINDOW = 1024
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASK = "Keep a log of the weather reports that I send."

TOOL_TEMPLATE = """\
{%- if tools %}
{{- '<|im_start|>system\\n' }}
{%- if messages[0].role == 'system' %}{{ messages[0].content + '\\n\\n' }}{% endif %}
{{- 'You can call these:\\n<tools>' }}
{%- for tool in tools %}{{ '\\n' }}{{ tool | tojson }}{% endfor %}
{{- '\\n</tools>\\nAnswer with <tool_call>{"name": ..., "arguments": ...}</tool_call>.<|im_end|>\\n' }}
{%- endif %}
{%- for message in messages %}
{%- if message.role == 'tool' %}
{{- '<|im_start|>user\\n<tool_response>\\n' + message.content + '\\n</tool_response><|im_end|>\\n' }}
{%- elif not (tools and loop.first and message.role == 'system') %}
{{- '<|im_start|>' + message.role + '\\n' + (message.content or '') }}
{%- for call in message.tool_calls or [] %}
{{- '\\n<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' }}
{{- call.function.arguments | tojson }}{{ '}\\n</tool_call>' }}
{%- endfor %}
{{- '<|im_end|>\\n' }}
{%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""

TEXTS = [
    "What does this do?",
    "今天北京的天气怎么样",
    "東京タワーは高いです。",
    "안녕하세요, 세계",
    "Ship it 🚀🎉 👩‍💻",
    "def f(x):\n\treturn {'a': x ** 2}  # <b>&\n",
    'fn main() { println!("{:?}", 1_000.5); }',
    "  spaces   and\r\nline ends \n\n",
    "Größe: 12345,67 € — naïve café",
    "user",
]


@contextlib.contextmanager
def llama(folder, *flags):
    port = free_port()
    command = [TOOLS / "llama/bin/llama-server", "-m", TOOLS / "smol.gguf", "-c", WINDOW, "--jinja", "--port", port]
    with running([*command, *flags], f"http://127.0.0.1:{port}/health", folder / "llama.log"):
        yield f"http://127.0.0.1:{port}"


def short_summaries(folder):
    """Flags for pleat. Long summaries would take most of the time."""
    (folder / "short.toml").write_text("[models.smol]\nmax_output = 64")
    return ["--config", folder / "short.toml"]


@pytest.mark.parametrize("strategy", ["drop", "truncate", "summarize"])
def test_a_streamed_conversation_five_times_the_window(strategy, tmp_path):
    flags = ["--strategy", strategy, *short_summaries(tmp_path)]
    # With --verbose the server logs each prompt, which shows what really reached the model.
    with llama(tmp_path, "--verbose") as server, pleat(tmp_path / "data", server, *flags) as proxy:
        client = openai.OpenAI(base_url=f"{proxy}/v1", api_key="dummy", max_retries=0)
        messages, usages = [{"role": "user", "content": TASK}], []

        def length():
            return len(
                json.loads(fetch(f"{server}/tokenize", {"content": " ".join(m["content"] for m in messages)}))["tokens"]
            )

        while length() < 5 * WINDOW:
            options = {"stream": True, "stream_options": {"include_usage": True}}
            chunks = list(client.chat.completions.create(model="smol", messages=messages, max_tokens=3, **options))
            said = "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
            usages.append(chunks[-1].usage)
            report = " ".join(f"On day {len(usages)} town {town} had light rain and a cold wind." for town in range(10))
            messages += [{"role": "assistant", "content": said or "Noted."}, {"role": "user", "content": report}]

    total = pleat_json("report", "--data-dir", tmp_path / "data")["total"]
    assert total["cuts"] >= 4
    assert total["failed"] == 0
    assert max(usage.prompt_tokens for usage in usages) <= WINDOW
    grown = [(a, b) for a, b in zip(usages, usages[1:], strict=False) if b.prompt_tokens > a.prompt_tokens + 100]  # noqa: RUF007
    assert len(grown) >= 10
    assert sum(b.prompt_tokens_details.cached_tokens >= a.prompt_tokens for a, b in grown) >= len(grown) - total["cuts"]
    was_summarised = "This summary is a record" in (tmp_path / "llama.log").read_text(errors="replace")
    assert was_summarised == (total["summaries"] > 0) == (strategy == "summarize")


def test_the_model_does_not_take_up_pleat_s_notes(tmp_path):
    places = ["Lisbon", "Oslo", "Cairo", "Lima", "Hanoi", "Perth", "Quito", "Riga", "Accra", "Kyoto", "Turin", "Dakar"]
    advice = (
        "{0} is a fine place for a week, and spring is the best time to see it. Walk through the old streets in the "
        "morning, eat where the people of {0} eat, and keep a day free for the country around it. Book a room early, "
        "carry some cash, and learn a few words before you go, since that opens many doors in {0}."
    )
    answers = []
    with llama(tmp_path) as server, pleat(tmp_path / "data", server) as proxy:
        client = openai.OpenAI(base_url=f"{proxy}/v1", api_key="dummy", max_retries=0)
        for trip in range(3):
            messages = []
            for place in random.Random(trip).sample(places, len(places)):
                messages.append({"role": "user", "content": f"Should I visit {place}?"})
                messages.append({"role": "assistant", "content": advice.format(place)})
            for seed in range(4):
                sampling = {"max_tokens": 12, "temperature": 0.7, "seed": seed}
                reply = client.chat.completions.create(model="smol", messages=messages[:-1], **sampling)
                answers.append(reply.choices[0].message.content)
    assert pleat_json("report", "--data-dir", tmp_path / "data")["total"]["cuts"] == 3
    assert [answer for answer in answers if re.search(r"(?i)pleat|omitted|record|[\[<]", answer)] == []


def test_the_lab_asks_the_model_once_and_then_its_cache(tmp_path):
    messages = [{"role": "user", "content": TASK}]
    for day in range(4):
        report = " ".join(f"On day {day} town {town} had light rain and a cold wind." for town in range(10))
        messages += [
            {"role": "assistant", "content": f"Noted day {day}. " + report},
            {"role": "user", "content": "Go on."},
        ]
    messages.append({"role": "assistant", "content": "Noted."})
    (tmp_path / "task.json").write_text(json.dumps({"model": "smol", "max_tokens": 16, "messages": messages}))
    with llama(tmp_path) as server:
        flags = ["--strategy", "fold,summarize", "--window", "640", "--live", server]
        flags += ["--live-steps", "1", "--live-tokens", "8", *short_summaries(tmp_path)]
        first, second = (pleat_json("compare", tmp_path / "task.json", "--data-dir", tmp_path, *flags) for _ in "12")
    for result in first["results"]:
        assert (result["cuts"] > 0, result["fallbacks"], result["live"]["answered"]) == (True, 0, 1)
    assert first["live"]["calls"] == second["live"]["cached"] >= 5
    assert (second["live"]["calls"], second["results"]) == (0, first["results"])


def conversation(seed, with_tools):
    pick = random.Random(seed)
    messages = [{"role": "system", "content": pick.choice(TEXTS)}] if seed % 2 else []
    for turn in range(pick.randint(0, 2)):
        messages.append({"role": "user", "content": pick.choice(TEXTS)})
        if with_tools:
            function = {"name": "look_up", "arguments": json.dumps({"query": pick.choice(TEXTS), "limit": turn})}
            call = {"id": f"call_{turn}", "type": "function", "function": function}
            messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": pick.choice(TEXTS)})
        messages.append({"role": "assistant", "content": pick.choice(TEXTS)})
    last = [{"type": "text", "text": text} for text in pick.sample(TEXTS, 2)] if seed % 5 == 0 else TEXTS[seed % 10]
    request = {"model": MODEL, "max_tokens": 1, "messages": [*messages, {"role": "user", "content": last}]}
    schema = {"type": "object", "properties": {"query": {"type": "string"}, "limit": {"type": "integer"}}}
    tool = {
        "type": "function",
        "function": {"name": "look_up", "description": pick.choice(TEXTS), "parameters": schema},
    }
    return request | ({"tools": [tool]} if with_tools else {})


@pytest.mark.parametrize("with_tools", [False, True])
def test_counts_equal_the_server_s(with_tools, tmp_path):
    template = tmp_path / "tools.jinja"
    template.write_text(TOOL_TEMPLATE)
    with llama(tmp_path, *(["--chat-template-file", template] if with_tools else [])) as server:
        for seed in range(30):
            request = conversation(seed, with_tools)
            billed = json.loads(fetch(f"{server}/v1/chat/completions", request))["usage"]["prompt_tokens"]
            flags = ["--data-dir", tmp_path, *(["--chat-template", template] if with_tools else [])]
            counted = pleat_json("count", "-", *flags, text=json.dumps(request))
            assert (counted["total"], counted["exact"]) == (billed, True), request
            assert (counted["sections"]["tools"] > 0) == with_tools
