from pydantic_ai import Agent
from task import INSTRUCTIONS, MODE, MODEL, QUESTIONS, TOOLS, Outcome


async def follow(context, events):
    """An agent that has a handler for events streams its requests."""
    async for _ in events:
        pass


output = Outcome if MODE == "schema" else str
agent = Agent(MODEL, instructions=INSTRUCTIONS, tools=TOOLS, output_type=output)
handler = follow if MODE == "stream" else None
history = []
for question in QUESTIONS:
    result = agent.run_sync(question, message_history=history, event_stream_handler=handler)
    history = result.all_messages()
    print(result.output)
