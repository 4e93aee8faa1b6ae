r"""Lay a chat out in the model's template, and find the stretches of it that the assistant wrote.

A reply is what the template adds to the generation prompt. That is enough while the chat only grows at its end. Many
templates also rewrite earlier turns, to drop their reasoning or to move the system prompt. Then marks are put into the
messages around a reply, which show where it has gone:

    ...the question[mark]<end><start>assistant: the reply<end><start>user: [mark]the next question...
                         `- as in the prompt -'`-- learned --'
"""

import functools
import itertools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jinja2

from shardwise.train.data.files import DataError, Notes
from shardwise.train.data.messages import Message

Span = tuple[int, int]

_PIECE = re.compile(r"<[^<>\s]*>|\w+|.", re.DOTALL)
_TAG = re.compile(r"{%[-+]?\s*generation\s*[-+]?%}")
_TAGGED = "give --chat-template one with {% generation %} tags"
_OTHER_TEMPLATE = "give --chat-template one that does, such as 'chatml'"


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] | None
    settings: dict[str, Any]  # Variables of the template.
    place: str


@dataclass(frozen=True)
class Template:
    tokenizer: Any
    follows_tags: bool  # Whether `{% generation %}` decides. In a model's own template it often takes in the header.

    def lay_out(self, chat: Chat, notes: Notes) -> tuple[str, list[Span]]:
        """The chat as the model sees it, and the stretches to learn."""
        if not self.tokenizer.chat_template:
            raise DataError(
                chat.place, "chat messages need a model with a chat template, or one given by --chat-template chatml"
            )
        try:
            chat = self._as_the_template_takes(chat)
            text = self._render(chat)
            self._check_messages_are_shown(chat, text, notes)
            self._check_tools_are_shown(chat, text)
            return text, self._learned(chat, text)
        except DataError:
            raise
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise DataError(chat.place, f"the model's chat template refuses these messages: {error}") from None

    def _render(self, chat: Chat, count: int | None = None, *, prompt: bool = False) -> str:
        return str(self._apply(chat, count, tokenize=False, add_generation_prompt=prompt))

    def _apply(self, chat: Chat, count: int | None = None, **how: Any) -> Any:
        return self.tokenizer.apply_chat_template(chat.messages[:count], tools=chat.tools, **how, **chat.settings)

    def _as_the_template_takes(self, chat: Chat) -> Chat:
        """Some templates join a call's arguments to other text, and need them as text."""
        if any("tool_calls" in message for message in chat.messages):
            try:
                self._render(chat)
            except TypeError:
                return _with_calls(chat, "arguments", lambda arguments, _: json.dumps(arguments, ensure_ascii=False))
        return chat

    def _check_messages_are_shown(self, chat: Chat, text: str, notes: Notes) -> None:
        """A template passes over what it does not know. So mark each thing, and look for the marks."""
        marked = _with_calls(chat, "name", lambda name, where: name + _mark("call", *where))
        for index, message in enumerate(marked.messages):
            for key in ("content", "reasoning_content"):
                if message.get(key, "").strip():
                    message[key] += _mark(key, index)
        shown = self._render(marked).lower()

        for index, message in enumerate(chat.messages):
            place, role, content = f"{chat.place}, message {index + 1}", message["role"], message["content"]
            calls = range(len(message.get("tool_calls", ())))
            if not all(_mark("call", index, number) in shown for number in calls):
                raise DataError(place, f"the chat template does not show this message's tool calls; {_OTHER_TEMPLATE}")
            if content.strip() and _mark("content", index) not in shown:
                if role not in ("system", "developer") and not calls:
                    raise DataError(place, f"the chat template does not show {role!r} messages; {_OTHER_TEMPLATE}")
                notes.add(f"{role} messages whose text the chat template leaves out", place)
            if message.get("reasoning_content", "").strip():
                has_reasoning = _mark("reasoning_content", index) in shown
            else:
                has_reasoning = content.rpartition("</think>")[0].rpartition("<think>")[2].strip() in text
            if role == "assistant" and not has_reasoning:
                notes.add("replies whose reasoning the chat template leaves out", place)

    def _check_tools_are_shown(self, chat: Chat, text: str) -> None:
        if not chat.tools or self._render(replace(chat, tools=None)) != text:
            return
        system = "".join(message["content"] for message in chat.messages if message["role"] == "system")
        functions = (tool["function"] if isinstance(tool.get("function"), dict) else tool for tool in chat.tools)
        if not all(str(function.get("name")) in system for function in functions):  # Some data spells them out itself.
            cause = f"the chat template does not show tools; {_OTHER_TEMPLATE}, or give --skip-columns tools"
            raise DataError(chat.place, cause)

    def _learned(self, chat: Chat, text: str) -> list[Span]:
        replies = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant" and index]
        muted = [index for index in replies if chat.messages[index].get("weight") == 0]
        if not (self.follows_tags and _TAG.search(self.tokenizer.get_chat_template(None, chat.tools))):
            return [self._reply(chat, index, text) for index in replies if index not in muted]
        # The template says itself what the assistant produces, but knows nothing of weights.
        unwanted = [self._reply(chat, index, text) for index in muted]
        return [
            (start, stop)
            for start, stop in self._generated(chat)
            if not any(start < end and begin < stop for begin, end in unwanted)
        ]

    def _generated(self, chat: Chat) -> list[Span]:
        how = {"return_offsets_mapping": True, "verbose": False}
        encoded = self._apply(chat, return_dict=True, return_assistant_tokens_mask=True, tokenizer_kwargs=how)
        tokens = zip(encoded["assistant_masks"], encoded["offset_mapping"], strict=True)
        runs = ([span for _, span in run] for wanted, run in itertools.groupby(tokens, lambda pair: pair[0]) if wanted)
        return [(run[0][0], run[-1][1]) for run in runs]

    def _reply(self, chat: Chat, index: int, text: str) -> Span:
        before, after = self._render(chat, index, prompt=True), self._render(chat, index + 1)
        if after.startswith(before) and text.startswith(after):
            return len(before), len(after)
        return self._moved_reply(chat, index, text)

    def _moved_reply(self, chat: Chat, index: int, text: str) -> Span:
        lost = DataError(
            chat.place, f"the model's chat template rewrites message {index + 1} past recognition; {_TAGGED}"
        )
        opening, closing = _mark("opening"), _mark("closing")

        def past_the_opening(marked: Chat, count: int | None = None, *, prompt: bool = False) -> str:
            _, found, rest = self._render(marked, count, prompt=prompt).rpartition(opening)
            if not found:
                raise lost
            return rest

        opened = _with_mark(chat, index - 1, opening, last=True)
        # What follows the turn before: in the prompt for this reply, and in the whole chat.
        lead, rest = past_the_opening(opened, index, prompt=True), past_the_opening(opened)
        offset, start = len(text) - len(rest), _shared_length(lead, rest)
        ending_before = _shared_length(lead, past_the_opening(opened, index))
        if start < ending_before:  # The turn before ends otherwise once it is not the last, so go by the header.
            header = _PIECE.match(lead, ending_before)
            if header is None or (start := rest.find(header[0], start)) < 0:
                raise lost
            start += _shared_length(lead[ending_before:], rest[start:])
        if not text.endswith(rest[start:]):
            raise lost
        if index + 1 == len(chat.messages):
            return offset + start, len(text.rstrip() if text.rstrip().endswith(tuple(self._added_tokens)) else text)

        # The reply ends within this, which goes on to the next turn's content.
        stretch, found, _ = past_the_opening(_with_mark(opened, index + 1, closing, last=False)).partition(closing)
        alone = past_the_opening(opened, index + 1)  # The reply as the model would write it, as the last.
        if alone.startswith(lead) and stretch.startswith(alone) and rest.startswith(alone):
            return offset + start, offset + len(alone)
        # A call may end in a token of its own. But some templates end every chat with the generation prompt.
        own = [] if alone.endswith(lead) else [token for token in self._added_tokens if alone.rstrip().endswith(token)]
        for ending in own + self._end_of_turn:
            stop = stretch.rfind(ending, start) + len(ending)
            if found and stop >= start + len(ending) and rest.startswith(stretch[:stop]):
                return offset + start, offset + stop
        raise lost

    @functools.cached_property
    def _added_tokens(self) -> list[str]:
        return sorted((token for token in self.tokenizer.get_added_vocab() if token.strip()), key=len, reverse=True)

    @functools.cached_property
    def _end_of_turn(self) -> list[str]:
        """What closes a plain reply when the chat goes on: up to a special token, or as much as a last reply has."""
        reply, question = _mark("reply"), _mark("question")
        turns = [("user", "?"), ("assistant", reply), ("user", question)]
        probe = Chat([{"role": role, "content": content} for role, content in turns], None, {}, "")
        last, bridge = (self._render(probe, count).partition(reply)[2].partition(question)[0] for count in (2, 3))
        shared = bridge[: _shared_length(last, bridge)]
        stops = [bridge.index(token) + len(token) for token in self._added_tokens if token in (shared or bridge)]
        ending = bridge[: min(stops)] if stops else shared
        return [ending.strip() or ending] if ending else []


def _mark(*names: object) -> str:
    """A word that no text has, and that no filter of a template escapes or trims."""
    return "_".join(map(str, ("zqmark", *names, "qz")))


def _with_mark(chat: Chat, index: int, mark: str, *, last: bool) -> Chat:
    """It goes inside the content's outer white space, which a template may trim, and tags, which it may test for."""
    content = chat.messages[index]["content"]
    if last:
        cut = len(re.sub(r"</\w+>$", "", content.rstrip()).rstrip())
    else:
        cut = len(content) - len(re.sub(r"^<\w+>", "", content.lstrip()).lstrip())
    message = {**chat.messages[index], "content": content[:cut] + mark + content[cut:]}
    return replace(chat, messages=[*chat.messages[:index], message, *chat.messages[index + 1 :]])


def _with_calls(chat: Chat, key: str, change: Callable[[Any, tuple[int, int]], Any]) -> Chat:
    """A copy with one key of each call changed. `change` gets its value, and the message's and the call's indices."""
    messages = [dict(message) for message in chat.messages]
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            message["tool_calls"] = [
                {**call, "function": {**call["function"], key: change(call["function"][key], (index, number))}}
                for number, call in enumerate(message["tool_calls"])
            ]
    return replace(chat, messages=messages)


def _shared_length(one: str, other: str) -> int:
    """In whole words and tags, so that `<think>` and `<tool_call>` share nothing."""
    if other.startswith(one):
        return len(one)
    pairs = zip(_PIECE.finditer(one), _PIECE.finditer(other), strict=False)
    return next((mine.start() for mine, theirs in pairs if mine[0] != theirs[0]), len(other))
