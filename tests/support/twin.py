"""What the tests on the twin have in common."""

from contextlib import contextmanager

from devkit.server import FORK
from devkit.twin import FP32, serve_on_twin
from dsv4_patch.tools.profile.batches import batches_of
from dsv4_patch.tools.profile.reading import read_capture
from support.launching import PATCHED

# A fault must show by far more than the tolerance.
CLEARLY_WRONG = 1e-3

SIZES = ("--max-model-len", "9000", "--max-num-seqs", "4", "--max-num-batched-tokens", "1024")
EAGER = (*SIZES, "--enforce-eager")
# For releases after 0.13.0rc3. Stock 0.26.0rc1 cannot start in the engine's own process.
PAGED = (*EAGER, "--max-num-batched-tokens", "256", "--distributed-executor-backend", "mp")
# Decoding from these crosses 128, 256, 384 and 768. The last chunk of 303 ends one short of a
# group of 4, which a draft would complete.
BEFORE_BOUNDARIES = (101, 245, 303, 370, 740)
TOKENS_TO_CROSS = 45


def twin_starter(image, checkpoint, *always_written_with):
    @contextmanager
    def start(flags, variables=PATCHED, written_with=()):
        """A server in fp32, whose caches hold NaN until they are written."""
        folder = checkpoint(*always_written_with, *written_with)
        with serve_on_twin(image, folder, flags, **FORK | FP32 | variables) as server:
            server.probe("poison")
            yield server

    return start


def drafts_that_a_profile_shows(run):
    """The profiler gives each input's shape, in the order of the op's definition."""
    rows = (
        f'SparseAttnSharedkv,1,"{",".join(map(str, q))};;;;;{",".join(map(str, table))}"'
        for q, table in run.ranks[0]["attention"]
    )
    path = run.folder / "kernel_details.csv"
    path.write_text("\n".join(("Name,Duration(us),Input Shapes", *rows)))
    return batches_of(read_capture(path)).drafts


def has_mixed_batch(run):
    return any(min(sizes) == 1 < max(sizes) for sizes in ([n for _, n in s] for s in run.steps))
