"""SwiGLU with V4's limit: the gate is capped, and the other half clamped."""
