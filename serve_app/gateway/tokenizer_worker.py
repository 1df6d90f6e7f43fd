"""The process in which one tokenizer counts. `tokenizer_pool.py` runs this file, which imports nothing of Slotbook.

Each message on its input is a line with a length, and then so many bytes. The first is a tokenizer.json, and the others
are texts. It answers each with a line that holds a count, and ends when its input does, and so with its gateway.
"""

import os
import signal
import sys


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches this process too, while its gateway still drains.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    from tokenizers import Tokenizer

    source = sys.stdin.buffer
    messages = (source.read(int(line)) for line in source)
    tokenizer = Tokenizer.from_buffer(next(messages))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    print(0, flush=True)
    for message in messages:
        (encoding,) = tokenizer.encode_batch_fast([message.decode(errors="ignore")], add_special_tokens=False)
        print(len(encoding), flush=True)


if __name__ == "__main__":
    main()
