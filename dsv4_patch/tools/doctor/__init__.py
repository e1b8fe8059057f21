"""Judges an install, a checkpoint and a launch script, without starting anything."""
