"""`dsv4-patch doctor`: runs the launch rules, and checks of its own, without starting vllm."""

AREAS = ("install", "checkpoint", "launch")
