"""A voice-style agent with tools: python voice_agent.py [URL]

Each line of stdin stands for what a speech recognizer heard. Each line of stdout is a sentence to speak, and is printed
as soon as it is whole.
"""

import json
import os
import re
import sys
from typing import Any

from openai import OpenAI

SYSTEM = "You are a warehouse robot. Use your tools, and answer in short spoken sentences."
PLACE = {"type": "object", "properties": {"place": {"enum": ["dock", "charger", "shelves"]}}, "required": ["place"]}
TOOLS: Any = [
    {"type": "function", "function": {"name": "drive", "description": "Drive to a place.", "parameters": PLACE}},
    {"type": "function", "function": {"name": "battery", "description": "Read the battery's charge."}},
]
MAX_ROUNDS = 4  # of calls, for one order


def drive(place: str) -> str:
    return f"Arrived at the {place}."


def battery() -> str:
    return "The battery is at 81%."


def speak_reply(client: OpenAI, messages: list[Any], may_call: bool) -> dict[str, Any]:
    """Streams one reply, speaks its sentences, and returns it as a message."""
    chunks = client.chat.completions.create(
        model="any",
        messages=messages,
        tools=TOOLS,
        tool_choice="auto" if may_call else "none",
        max_tokens=200,
        reasoning_effort="none",
        stream=True,
        extra_body={"on_overflow": "drop-oldest"},
    )
    text = ""
    unspoken = ""
    calls = []
    for chunk in chunks:
        delta = chunk.choices[0].delta
        calls += [call.model_dump() for call in delta.tool_calls or ()]  # dsa-edge sends each call whole
        text += delta.content or ""
        *sentences, unspoken = re.split(r"(?<=[.!?])\s+", unspoken + (delta.content or ""))
        for sentence in sentences:
            print(sentence.strip(), flush=True)
    if unspoken.strip():
        print(unspoken.strip(), flush=True)
    return {"role": "assistant", "content": text, "tool_calls": calls}


def main(url: str = "http://127.0.0.1:8000") -> None:
    client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("DSA_EDGE_API_KEY", "none"))
    actions: dict[str, Any] = {"drive": drive, "battery": battery}
    messages: list[Any] = [{"role": "system", "content": SYSTEM}]
    for heard in filter(str.strip, sys.stdin):
        messages.append({"role": "user", "content": heard.strip()})
        for rounds in range(MAX_ROUNDS + 1):
            reply = speak_reply(client, messages, may_call=rounds < MAX_ROUNDS)
            messages.append(reply)
            for call in reply["tool_calls"]:
                result = actions[call["function"]["name"]](**json.loads(call["function"]["arguments"]))
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
            if not reply["tool_calls"]:
                break


if __name__ == "__main__":
    main(*sys.argv[1:])
