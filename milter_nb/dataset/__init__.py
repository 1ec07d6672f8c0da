"""The stored training examples: label precedence, writing, undo, retention and listing."""
