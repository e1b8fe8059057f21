import asyncio

from agents import Agent, Runner, function_tool
from settings import thinking
from task import INSTRUCTIONS, MODE, MODEL, QUESTIONS, TOOLS, Outcome

agent = Agent(
    name="mender",
    instructions=INSTRUCTIONS,
    model=MODEL,
    model_settings=thinking,
    tools=[function_tool(tool) for tool in TOOLS],
    output_type=Outcome if MODE == "schema" else None,
)


async def converse():
    history = []
    for question in QUESTIONS:
        history.append({"role": "user", "content": question})
        if MODE == "stream":
            result = Runner.run_streamed(agent, history)
            async for _ in result.stream_events():
                pass
        else:
            result = await Runner.run(agent, history)
        history = result.to_input_list()
        print(result.final_output)


asyncio.run(converse())
