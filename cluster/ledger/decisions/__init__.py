"""Each change that can be made: the books and a time in, and events or a refusal out."""
