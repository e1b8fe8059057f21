"""What a launch asks for, and the rules that say whether it can run."""
