"""The dialect of OpenAI's own API, which is also assumed for any provider that is not known to do more."""

# ruff: noqa: RUF012 (DialectAdapter declares these attributes as read-only mappings.)

from cluster.engines.dialects.adapter import DialectAdapter, field_names


class OpenAiDialect(DialectAdapter):
    """Gives its counts only at the end of an answer, and cannot continue an assistant's message."""

    chat_fields = field_names("reasoning_effort verbosity")
    completion_fields = field_names("suffix echo response_format")
    rerank_fields = field_names("max_tokens_per_doc")
    refused = field_names("functions function_call audio modalities moderation web_search_options best_of")
    alternatives = {"functions": "Send them as tools.", "function_call": "Use tool_choice."}
    neutral_values = {
        "best_of": (1,),
        "function_call": ("none",),
        "modalities": (["text"],),
        "response_format": ({"type": "text"},),
        "verbosity": ("medium",),
        "web_search_options": (),
    }
    # OpenAI's newer models know only this name for the limit, and most other servers only max_tokens.
    knows_max_completion_tokens = True
