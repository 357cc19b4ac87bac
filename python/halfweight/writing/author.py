"""Decides how each document starts, and what the model is asked to add to it."""

import random
import re
from collections.abc import Generator
from dataclasses import dataclass
from typing import Self

from halfweight.errors import InvalidArgument
from halfweight.tokenizer import Tokenizer
from halfweight.writing import prompts
from halfweight.writing.documents import Document
from halfweight.writing.sampler import Request, Sampler, Script

# Vocabularies list bytes and control tokens first, and then pieces by falling frequency. These are common pieces.
_COMMON_TOKENS = range(512, 16384)
_USUAL_LENGTH = 512
_QUESTION_TOKENS = 96
_PASSAGE_TOKENS = range(24, 160)

# Each of these is the share of the prose documents, or of the chats, that...
_LONG_PROSE = 0.06  # fill a whole row, so that attention over a long context is trained too
_PROSE_FROM_OPENINGS = 0.5  # start with one of PROSE_OPENINGS, and not with one random token
_OWN_QUESTIONS = 0.4  # have a question that the model wrote, and not one of TASKS
_SYSTEM_PROMPTS = 0.15  # have a system prompt of ours
_FOLLOW_UPS = 0.2  # go on to a second turn


@dataclass(frozen=True)
class ChatFrame:
    """The text that a chat template puts around a conversation's contents."""

    before_question: str
    after_question: str
    after_reply: str | None
    """From the end of a reply to the next question. None if the template does not show earlier replies as they are."""
    around_system: tuple[str, str] | None
    """Takes the place of `before_question` where there is a system prompt. None if the template takes none."""

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self | None:
        """Renders the template once, which is far faster than once for each chat. None if the model has no template."""

        def around(*roles: str) -> list[str] | None:
            contents = [f"placeholder{number}" for number in range(len(roles))]
            messages = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]
            try:
                text, _ = tokenizer.encode_chat(messages, add_generation_prompt=True)
            except InvalidArgument:
                return None
            pattern = r"placeholder\d"
            return re.split(pattern, text) if re.findall(pattern, text) == contents else None

        if (one_turn := around("user")) is None:
            return None
        two_turns, with_system = around("user", "assistant", "user"), around("system", "user")
        return cls(
            before_question=one_turn[0],
            after_question=one_turn[1],
            after_reply=two_turns[2] if two_turns else None,
            around_system=(with_system[0], with_system[1]) if with_system else None,
        )


class Author:
    """Makes the scripts of documents of up to `length` tokens. A script's text depends only on its seed."""

    def __init__(self, tokenizer: Tokenizer, sampler: Sampler, length: int) -> None:
        self._tokenizer = tokenizer
        self._ends = sampler.end_token_ids
        self._length = min(length, sampler.context)
        self._frame = ChatFrame.of(tokenizer)
        self._start = tokenizer.encode("")
        self._tokens = [token for token in range(tokenizer.token_count) if token not in tokenizer.special_token_ids]
        self._common_tokens = self._tokens[_COMMON_TOKENS.start : _COMMON_TOKENS.stop] or self._tokens

    @property
    def can_chat(self) -> bool:
        return self._frame is not None

    def prose(self, seed: str) -> Script:
        chance = random.Random(seed)
        is_long = chance.random() < _LONG_PROSE
        tokens = self._opening(chance)[: self._length - 1]
        room = max(1, (self._length if is_long else min(self._length, _USUAL_LENGTH)) - len(tokens))
        # A chat model would end most prose after a few words.
        least = room if is_long else room // 4
        written = yield Request(tokens, room, 1.0, chance.getrandbits(63), least)
        return Document("prose", tokens + written, len(tokens))

    def chat(self, seed: str, question: str | None = None) -> Script:
        """Writes a chat. With `question`, it has one turn that asks it; otherwise the question is drawn at random."""
        frame, chance, is_free = self._frame, random.Random(seed), question is None
        assert frame is not None
        before = frame.before_question
        if is_free and frame.around_system and chance.random() < _SYSTEM_PROMPTS:
            before = self._filled(chance.choice(prompts.SYSTEM_PROMPTS), chance).join(frame.around_system)
        if question is None:
            question = yield from self._question(before, chance)
        # In a very short context, the prompt keeps its end and leaves room for a reply.
        tokens = self._encode(before + question + frame.after_question)[-max(1, self._length * 3 // 4) :]
        first_scored = len(tokens)
        tokens = tokens + (yield self._reply(tokens, chance))
        if is_free and frame.after_reply and tokens[-1] in self._ends and chance.random() < _FOLLOW_UPS:
            follow_up = self._filled(chance.choice(prompts.FOLLOW_UPS), chance)
            longer = tokens[:-1] + self._encode(frame.after_reply + follow_up + frame.after_question)
            if len(longer) < self._length:
                tokens = longer + (yield self._reply(longer, chance))
        return Document("chat", tokens, first_scored)

    def _reply(self, prompt: list[int], chance: random.Random) -> Request:
        """People use a chat model at low temperatures as well as high ones, so replies are written at both."""
        room = min(self._length - len(prompt), _USUAL_LENGTH)
        return Request(prompt, room, chance.choice((0.5, 0.8, 1.0)), chance.getrandbits(63))

    def _question(self, before: str, chance: random.Random) -> Generator[Request, list[int], str]:
        if chance.random() < _OWN_QUESTIONS:
            start = chance.choice(prompts.QUESTION_STARTS)
            return start + (yield from self._text_after(self._encode(before + start), _QUESTION_TOKENS, chance))
        task, passage = chance.choice(prompts.TASKS), ""
        if "{passage}" in task:
            opening = self._opening(chance)
            rest = yield from self._text_after(opening, chance.choice(_PASSAGE_TOKENS), chance)
            passage = (self._tokenizer.decode(opening, skip_special_tokens=True) + rest).strip()
        return self._filled(task, chance, passage=passage)

    def _text_after(self, prompt: list[int], most: int, chance: random.Random) -> Generator[Request, list[int], str]:
        if (room := min(most, self._length - len(prompt))) < 1:
            return ""
        written = yield Request(prompt, room, 1.0, chance.getrandbits(63))
        special = self._tokenizer.special_token_ids | self._ends
        return self._tokenizer.decode_continuation([token for token in written if token not in special]).rstrip()

    def _opening(self, chance: random.Random) -> list[int]:
        if chance.random() < _PROSE_FROM_OPENINGS:
            return self._tokenizer.encode(self._filled(chance.choice(prompts.PROSE_OPENINGS), chance))
        return [*self._start, chance.choice(chance.choice((self._common_tokens, self._tokens)))]

    def _filled(self, wording: str, chance: random.Random, passage: str = "") -> str:
        def value(slot: re.Match[str]) -> str:
            match slot[1]:
                case "topic" | "other":
                    return chance.choice(prompts.TOPICS) if chance.random() < 0.5 else self._word(chance)
                case "word" | "Word":
                    return self._word(chance, capitalized=slot[1] == "Word")
                case "a" | "b":
                    return str(chance.randrange(2, 10 ** chance.randint(1, 3)))
                case "few":
                    return str(chance.randint(2, 7))
                case "year":
                    return str(2025 - int(chance.expovariate(1 / 120)) % 1500)
                case "passage":
                    return passage
            return chance.choice({"role": prompts.ROLES, "language": prompts.LANGUAGES, "code": prompts.CODE}[slot[1]])

        return re.sub(r"\{(\w+)\}", value, wording)

    def _word(self, chance: random.Random, *, capitalized: bool = False) -> str:
        """A token that starts a word. Vocabularies hold tens of thousands of these: names, places and terms."""
        for _ in range(200):
            piece = self._tokenizer.piece(chance.choice(self._tokens))
            if len(piece) > 4 and piece[0] == " " and piece[1:].isalpha() and piece[1].isupper() == capitalized:
                return piece[1:]
        return chance.choice(prompts.TOPICS)

    def _encode(self, text: str) -> list[int]:
        """Adds no start token, since the template has written it."""
        return self._tokenizer.encode(text, add_special_tokens=False)
