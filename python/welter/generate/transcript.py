"""Generated text, printed as it grows."""

import re
import time
from typing import Any

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Transcript:
    """Each prompt's tokens up to its stop token. If `shown`, prints the first text as it grows and the rest last.

    It is a streamer, as transformers' `generate` takes one.
    """

    def __init__(self, tokenizer: Any, stop_tokens: set[int], prompt_count: int, shown: bool) -> None:
        self.tokens: list[list[int]] = [[] for _ in range(prompt_count)]
        self.times = [time.perf_counter()]  # The start, and then each step's end.
        self._tokenizer, self._stop_tokens, self._shown = tokenizer, stop_tokens, shown
        self._open = set(range(prompt_count))
        self._context_start = self._printed_tokens = 0
        self._has_seen_prompts = False

    def put(self, step: Any) -> None:
        """Takes the prompts, and then a token for each text at a time."""
        if not self._has_seen_prompts or not self._open:
            self._has_seen_prompts = True
            return
        self.times.append(time.perf_counter())
        tokens = step.flatten().tolist()
        for row in sorted(self._open):
            self.tokens[row].append(tokens[row])
            if tokens[row] in self._stop_tokens:
                self._open.remove(row)
        if self._shown:
            self._print_new_text(final=False)

    def end(self) -> None:
        if self._shown:
            self._print_new_text(final=True)
            print(*(f"\n\n{_as_plain_text(text)}" for text in self.texts()[1:]), sep="", end="\n\n")

    def texts(self) -> list[str]:
        return [self._decode(tokens) for tokens in self.tokens]

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True)

    def _print_new_text(self, final: bool) -> None:
        # How a token reads depends on the one before, and a character may span several.
        tokens = self.tokens[0]
        before = self._decode(tokens[self._context_start : self._printed_tokens])
        text = self._decode(tokens[self._context_start :])[len(before) :]
        if text and (final or not text.endswith("\N{REPLACEMENT CHARACTER}")):
            print(_as_plain_text(text), end="", flush=True)
            self._context_start, self._printed_tokens = self._printed_tokens, len(tokens)


def _as_plain_text(text: str) -> str:
    """A model can write terminal escapes as well as anything else."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
