"""Resource limits for parsing one message. A message that exceeds one is scored on the part that fits.

`Budget` bounds the total work, however the message is split or nested. Its unit is the step, about one
nanosecond in the worst case, and every operation that a sender can multiply costs steps. One linear pass over
the text is free, and each consumer has a cheaper fallback, so exhausting the budget hides no text.
"""

MAX_MESSAGE_BYTES = 50 << 20
MAX_HEADER_FIELDS = 1000
MAX_SEARCHED_HEADER_BYTES = 1 << 20  # For the fields that describe a sender, such as List-Post.
MAX_PARTS = 1000
MAX_DEPTH = 30
MAX_ENCODED_TEXT_BYTES = 10 << 20  # All text parts together. Above Postfix's default message_size_limit.
MAX_TEXT_PARTS = 10_000  # Read past MAX_PARTS or MAX_DEPTH. Dovecot exposes no more parts than this.
MAX_STEPS = 120_000_000  # The initial steps of a `Budget`.

# Sizes of the excerpt's sections, after whitespace, comments and hidden text are removed.
MAX_HEADER_BYTES = 8 << 10
MAX_HEADER_VALUE_BYTES = 256
MAX_SUBJECT_BYTES = 1 << 10
MAX_TEXT_BYTES = 64 << 10
MAX_MARKUP_BYTES = 1 << 10
MAX_POSSIBLY_HIDDEN_BYTES = 4 << 10
MAX_LINK_BYTES = 16 << 10
MAX_FULL_LINK_BYTES = 1 << 10  # Past this size, only the origin of each link is kept.
MAX_LINK_TARGET_BYTES = 100
MAX_ANNOTATIONS = 40


# Costs, in steps.
PART_COST = 25_000
SEARCHED_LINE_COST = 30
SNIFFED_PART_COST = 50_000
NESTED_BYTE_COST = 3  # Also bounds memory, since each level of decoded messages is retained.
PARAMETER_BYTE_COST = 300
ENCODED_WORD_BYTE_COST = 300
DECODING_ERROR_COST = 300
JOINED_LINE_COST = 200
URL_BYTE_COST = 20
URL_ESCAPE_COST = 600  # A non-ASCII byte counts as an escape.
MAX_FREE_URL_COST = 30_000  # A URL that costs no more than this is not charged.
# Extra steps per byte of HTML, so that an ordinary part is still styled after an expensive one.
FREE_STEPS_PER_HTML_BYTE = 8


class Budget:
    """The remaining resources for one message. `limit` names the first limit exceeded, or is None."""

    __slots__ = ("limit", "parts", "steps", "text_bytes", "text_parts")

    def __init__(self) -> None:
        self.steps, self.parts = MAX_STEPS, MAX_PARTS
        self.text_bytes, self.text_parts = MAX_ENCODED_TEXT_BYTES, MAX_TEXT_PARTS
        self.limit: str | None = None

    def spend_steps(self, steps: int) -> bool:
        """Deduct `steps` and return True. If too few remain, record the "work" limit and return False."""
        if steps > self.steps:
            self.record_exceeded_limit("work")
            return False
        self.steps -= steps
        return True

    def reserve_text_bytes(self, size: int) -> int:
        """Deduct up to `size` bytes from the text allowance, and return the number deducted."""
        if size > self.text_bytes:
            size = self.text_bytes
            self.record_exceeded_limit("text")
        self.text_bytes -= size
        return size

    def record_exceeded_limit(self, limit: str) -> None:
        """Record that `limit` was exceeded, unless another limit already was."""
        self.limit = self.limit or limit
