"""What can be wrong with a checkpoint's files."""

from collections.abc import Collection

_MOST_NAMES_SHOWN = 5


class CheckpointError(Exception):
    pass


class BadFile(CheckpointError):
    """A file cannot be read, or does not hold what its name promises."""

    def __init__(self, file: object, problem: str) -> None:
        super().__init__(f"{file} {problem}")
        self.problem = problem


class NoShards(CheckpointError):
    def __init__(self, folder: object) -> None:
        super().__init__(f"{folder} has no .safetensors file")


class MissingShards(CheckpointError):
    def __init__(self, missing: Collection[str], total: int) -> None:
        super().__init__(f"{len(missing)} of {total} shards are missing: {first_few(missing)}")


class MissingTensors(CheckpointError):
    def __init__(self, missing: Collection[str]) -> None:
        super().__init__(f"the index lists tensors that their shards lack: {first_few(missing)}")


def first_few(names: Collection[str]) -> str:
    """Lists the first few names for a message, and counts the rest."""
    rest = len(names) - _MOST_NAMES_SHOWN
    shown = ", ".join(sorted(names)[:_MOST_NAMES_SHOWN])
    return f"{shown}, and {rest:,} more" if rest > 0 else shown
