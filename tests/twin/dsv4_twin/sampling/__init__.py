"""A real engine whose model is a table of logits, so each token's true distribution is known.

The input processor, scheduler, model runner, proposer, samplers and detokenizer are upstream's own.
"""
