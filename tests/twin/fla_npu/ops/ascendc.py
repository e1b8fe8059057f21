"""Linear-attention ops. vllm-ascend imports them at start-up, and V4 calls none."""


def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(f"the twin has no {name}")

    return missing
