from langchain.agents import create_agent
from task import INSTRUCTIONS, MODE, MODEL, QUESTIONS, TOOLS, Outcome

schema = Outcome if MODE == "schema" else None
agent = create_agent(MODEL, TOOLS, system_prompt=INSTRUCTIONS, response_format=schema)
state = {"messages": []}
for question in QUESTIONS:
    asked = {"messages": [*state["messages"], {"role": "user", "content": question}]}
    if MODE == "stream":
        # Asking for "messages" makes the model stream.
        events = agent.stream(asked, stream_mode=["messages", "values"])
        *_, state = (value for kind, value in events if kind == "values")
    else:
        state = agent.invoke(asked)
    print(state["structured_response"] if schema else state["messages"][-1].text)
