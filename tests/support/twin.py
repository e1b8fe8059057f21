"""What the tests on the twin have in common."""

# A fault must show by far more than the tolerance.
CLEARLY_WRONG = 1e-3

SIZES = ("--max-model-len", "9000", "--max-num-seqs", "4", "--max-num-batched-tokens", "1024")
EAGER = (*SIZES, "--enforce-eager")
# Decoding from these crosses 128, 256, 384 and 768. The last chunk of 303 ends one short of a
# group of 4, which a draft would complete.
BEFORE_BOUNDARIES = (101, 245, 303, 370, 740)
TOKENS_TO_CROSS = 45


def has_mixed_batch(run):
    return any(min(sizes) == 1 < max(sizes) for sizes in ([n for _, n in s] for s in run.steps))
