"""Zero-shot support for targets that name a sentiment, such as `is_unhappy` or ENUM('positive', 'negative').

The embedding of a positive review is not close to that of the word 'positive', so texts are projected on an axis
from negative to positive phrases instead.
"""

import numpy as np
import pyarrow as pa

from duckrt.encoding.context import EncodingContext

MAX_POLARITY = 2

# (positive, negative)
_CONTRASTING_PHRASES = (
    ("great", "terrible"),
    ("I love it", "I hate it"),
    ("excellent, highly recommended", "awful, avoid it"),
    ("very happy with it", "very disappointed with it"),
    ("wonderful and enjoyable", "boring and annoying"),
    ("works perfectly", "broken and useless"),
    ("friendly and helpful", "rude and unhelpful"),
    ("worth the money", "a waste of money"),
    ("the best", "the worst"),
    ("beautifully done", "poorly done"),
)
_WORDS_BY_POLARITY = {
    2: "excellent great",
    1: "positive pos good happy satisfied pleased like liked likes love loved enjoyed favorable favourable recommend "
    "recommends recommended praise",
    0: "neutral mixed ok okay average",
    -1: "negative neg bad poor unhappy dissatisfied unsatisfied disappointed angry dislike disliked hate hated "
    "unfavorable unfavourable",
    -2: "terrible awful",
}
_POLARITIES = {word: polarity for polarity, words in _WORDS_BY_POLARITY.items() for word in words.split()}
_MODIFIERS = {"not": -1, "very": 2, "strongly": 2}
_SCALE_NAMES = {"sentiment", "polarity"}  # with no polar word, they mean positive
_IGNORED_WORDS = {"review", "feedback", "comment", "opinion", "tone", "customer", "user", "product", "would", "it"}
_VOCABULARY = {*_POLARITIES, *_MODIFIERS, *_SCALE_NAMES, *_IGNORED_WORDS}


def get_polarity(phrase: str) -> int | None:
    """Return a value from -2 to 2, or None if `phrase` is not purely a sentiment, as in 'false positive'."""
    words = phrase.split()
    if not _VOCABULARY.issuperset(words):
        return None
    default = 1 if _SCALE_NAMES.intersection(words) else None
    polarity = next((_POLARITIES[word] for word in words if word in _POLARITIES), default)
    if polarity is None:
        return None
    factor = np.prod([_MODIFIERS.get(word, 1) for word in words])
    return int(np.clip(polarity * factor, -MAX_POLARITY, MAX_POLARITY))


def compute_sentiment_axis(context: EncodingContext) -> np.ndarray:
    """Return the unit vector from the mean negative phrase to the mean positive phrase."""
    positive_phrases, negative_phrases = zip(*_CONTRASTING_PHRASES, strict=True)
    positive = context.embed_texts(pa.chunked_array([positive_phrases]))
    negative = context.embed_texts(pa.chunked_array([negative_phrases]))
    axis = (positive - negative).mean(0, dtype=np.float64)
    return axis / np.linalg.norm(axis)
