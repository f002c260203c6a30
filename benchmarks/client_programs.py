"""The agents that benchmarks/clients.py runs, in an environment of their own. It takes the daemon's address."""

import asyncio
import os
import sys
from typing import Any

from checking import check

ORDER, RESULT, ANSWER = "Go to aisle seven.", "Arrived.", "I am there."
visited: list[int] = []


async def go_to(aisle: int) -> str:
    """Drive to an aisle."""
    visited.append(aisle)
    return RESULT


async def agents_sdk(streamed: bool) -> str:
    from agents import Agent, Runner, function_tool

    agent = Agent(name="Robot", instructions="Drive.", tools=[function_tool(go_to)])
    if not streamed:
        return str((await Runner.run(agent, ORDER)).final_output)
    result = Runner.run_streamed(agent, ORDER)
    async for _ in result.stream_events():
        pass
    return str(result.final_output)


async def livekit(**options: Any) -> str:
    from livekit.agents import Agent, AgentSession, function_tool
    from livekit.agents.utils import http_context
    from livekit.plugins.openai import responses

    model = responses.LLM(base_url=os.environ["OPENAI_BASE_URL"], **options)
    async with (
        http_context.open(),
        model,
        AgentSession(llm=model, vad=None, turn_handling={"turn_detection": "manual"}) as session,
    ):
        await session.start(Agent(instructions="Drive.", tools=[function_tool(go_to)]), record=False)
        result = await session.run(user_input=ORDER)
        return str(result.events[-1].item.text_content)


async def main(url: str) -> None:
    # The SDK would otherwise send its traces to OpenAI.
    os.environ.update(OPENAI_BASE_URL=f"{url}/v1", OPENAI_API_KEY="none", OPENAI_AGENTS_DISABLE_TRACING="1")
    os.environ["NO_PROXY"] = os.environ["no_proxy"] = "*"
    for name, run in {
        "OpenAI's Agents SDK": lambda: agents_sdk(streamed=False),
        "OpenAI's Agents SDK, streamed": lambda: agents_sdk(streamed=True),
        "LiveKit's Responses plugin": livekit,
        "LiveKit's Responses plugin, over HTTP": lambda: livekit(use_websocket=False),
    }.items():
        visited.clear()
        check((await run(), visited) == (ANSWER, [7]), name)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
