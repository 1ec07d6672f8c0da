"""The kinds of feature, and the view of the message that each belongs to."""

from milter_nb.models.views import FACT_PAIRS, TEXT_GRAMS

# A kind is its view times 32, plus an index. The kind of a word pair is that of its words plus one.
VIEW_SHIFT = 5
HEADER_NAME, HEADER_ORDER, HEADER_WORD, HEADER_PAIR, TAG, COLOR, ANNOTATION, SENDER_RULE, FACT = range(9)
SUBJECT, SUBJECT_PAIR, SUBJECT_GRAM = range(32, 35)
BODY, LINK, PHRASE, RULE = range(64, 68)
TEXT_GRAM, FACT_PAIR = TEXT_GRAMS << VIEW_SHIFT, FACT_PAIRS << VIEW_SHIFT

# The field name that users see for each kind. For header words and annotations it comes from the excerpt.
FIELD_NAMES = {
    HEADER_NAME: "header",
    HEADER_ORDER: "header-order",
    TAG: "html-tag",
    COLOR: "font-colour",
    SUBJECT: "subject",
    SUBJECT_PAIR: "subject-pair",
    SUBJECT_GRAM: "subject-gram",
    BODY: "body",
    LINK: "link",
    PHRASE: "phrase",
    TEXT_GRAM: "text-gram",
}

SUBJECT_IN_CAPITALS, FREE_IN_SUBJECT, LINE_IN_CAPITALS, SENDER_STARTS_WITH_DIGIT, SENDER_ALL_DIGITS = range(5)
PUNCTUATION_SHARE = 5  # The first of the rules for the punctuation thresholds.
PUNCTUATION_THRESHOLDS = (5, 10, 20, 40)
RULE_NAMES = (
    "subject in capitals",
    "FREE in capitals in the subject",
    "body line in capitals",
    "sender starts with digits",
    "sender is all digits",
    *(f"punctuation over {percent}%" for percent in PUNCTUATION_THRESHOLDS),
)
