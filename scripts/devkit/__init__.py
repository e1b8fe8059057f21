"""What the scripts and the test suite share. Standard library only, and never shipped."""
