"""The checks that only `doctor` makes: vllm finds these problems itself, or they are estimates."""
