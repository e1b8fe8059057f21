"""Runs the real engine core, scheduler and KV managers under seeded traffic, and checks each read.

No model is computed. Each KV cache slot that a step would write gets a *stamp*: a hash of all the
tokens up to that position. Each slot that a kernel would read must have the reader's own stamp.
"""
