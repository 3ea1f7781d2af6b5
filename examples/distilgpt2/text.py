"""The example's text: Python's own help topics, which every installation has."""

import random
from pydoc_data.topics import topics

LENGTH = 128


def splits(tokenizer):
    """Rows of tokens for training, for the Trainer's evaluations, and for the final measurement."""
    # Topics quote each other, so each paragraph is kept once: a held-out one is never trained on.
    paragraphs = list(dict.fromkeys(part for name in sorted(topics) for part in topics[name].split("\n\n")))
    tokens = tokenizer("\n".join(" ".join(part.split()) for part in paragraphs), verbose=False)["input_ids"]
    rows = [tokens[start : start + LENGTH] for start in range(0, len(tokens) - LENGTH, LENGTH)]
    random.Random(0).shuffle(rows)
    rows = [{"input_ids": row, "labels": row} for row in rows]
    return {"validation": rows[:8], "test": rows[8:40], "train": rows[40:]}
