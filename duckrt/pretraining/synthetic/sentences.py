"""Free text for synthetic rows. The number of distinct sentences is small, because each one has to be embedded."""

import numpy as np

# From the most negative to the most positive.
SENTIMENT_PHRASES = (
    "was a complete disaster",
    "has failed yet again",
    "is worse than promised",
    "could have been better",
    "is much as usual",
    "was fine on the whole",
    "went rather well",
    "is a real pleasure",
    "was the best ever",
)
TOPIC_NOUNS = (
    "delivery parcel courier packaging",
    "invoice refund payment price",
    "login password website app",
    "flight hotel train tour",
    "dinner coffee menu dessert",
    "match coach season transfer",
    "surgery medicine checkup therapy",
    "engine battery sensor repair",
    "lesson exam essay teacher",
    "film album concert novel",
)
TEMPLATES = ("The {} {}", "I think that my {} {}", "This week our {} {}")


def sample_sentences(rng: np.random.Generator, sentiment: np.ndarray, topic: np.ndarray) -> np.ndarray:
    """Return one sentence for each row. `sentiment` and `topic` are [rows] values in [0, 1)."""
    topics = rng.permutation(TOPIC_NOUNS)[: rng.integers(2, 6)]
    template = TEMPLATES[rng.integers(len(TEMPLATES))]
    nouns = " ".join(topics).split()
    sentences = np.array([[template.format(noun, phrase) for phrase in SENTIMENT_PHRASES] for noun in nouns])
    return sentences[(topic * len(nouns)).astype(int), (sentiment * len(SENTIMENT_PHRASES)).astype(int)]
