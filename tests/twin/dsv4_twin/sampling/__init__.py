"""A real engine whose model is a table, so that each token's true distribution is known.

The input processor, scheduler, model runner, proposer, samplers and detokenizer are upstream's own.
"""
