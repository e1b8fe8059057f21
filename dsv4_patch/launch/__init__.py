"""What a launch of vllm asks for, and the rules that say whether it can run.

`LaunchFacts` answers questions about one launch. `doctor` builds it from a script, and the start-up
check from vllm's own arguments and config. Both then run the rules in `rules/` on it.
"""
