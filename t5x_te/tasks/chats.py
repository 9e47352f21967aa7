"""A chat's turns as inputs and targets, from OpenAI's `role` and `content` or ShareGPT's `from` and `value`."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from t5x_te.data.records import BadRecord, as_text, damaged, is_blank, shown_names
from t5x_te.tasks.cells import as_list

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}
_WRITTEN_CHAT = re.compile(r"""\s*\[\s*\{(.*,)?\s*["'](role|from)["']\s*:""", re.DOTALL)


class Turn(NamedTuple):
    """`is_target` is false for the turns of others, and for those that OpenAI's `weight` of 0 keeps from training."""

    role: str
    text: str
    is_target: bool = False


def read_chat(chat: Any, system: Any = None) -> list[Turn]:
    """The turns that say something. `chat` is a list or, in a table, its JSON; `system` is a column of its own."""
    if isinstance(chat, str):
        try:
            chat = json.loads(chat, parse_float=str)
        except (ValueError, RecursionError):
            chat = None
    if not isinstance(chat, list) or not all(isinstance(entry, Mapping) for entry in chat):
        raise BadRecord(
            "the chat is not a list of turns such as {'role': 'user', 'content': ...}",
            "Correct the file or, if it holds no chats, name its inputs and targets in COLUMNS",
        )
    turns = [_turn(entry, number) for number, entry in enumerate(chat, 1)]
    if not is_blank(system) and not any(turn.role == "system" for turn in turns):
        turns.insert(0, Turn("system", as_text(system, "system")))
    return [turn for turn in turns if turn.is_target or not is_blank(turn.text)]


def _turn(entry: Mapping[str, Any], number: int) -> Turn:
    if not (entry.keys() & {"role", "from"} and entry.keys() & {"content", "value", "tool_calls"}):
        keys = shown_names(entry)
        raise BadRecord(f"turn {number} needs 'role' and 'content', or 'from' and 'value', but has {keys}")
    speaker = str(entry.get("role") or entry.get("from") or "")
    role = _ROLES.get(speaker.strip().lower())
    if role is None:  # It may be the assistant, whose turns would then be no targets.
        raise BadRecord(f"the role of turn {number} is {shown_names([speaker])}, not system, user, assistant or tool")
    if entry.get("tool_calls") or entry.get("function_call"):
        raise BadRecord(f"turn {number} calls a tool, which is not text", "Write the call into the turn's content")
    content = entry.get("value") if entry.get("content") is None else entry["content"]
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text", part) if isinstance(part, Mapping) else part for part in parts if part is not None]
    text = "\n".join(as_text(part, f"turn {number}") for part in texts)
    return Turn(role, text, role == "assistant" and entry.get("weight") not in (0, "0.0"))


def exchanges(turns: Sequence[Turn]) -> list[tuple[str, str]]:
    """For training: each of the assistant's turns, after the turns before it. An opening greeting answers nothing."""
    pairs = [(_prompt(turns[:index]), turn.text) for index, turn in enumerate(turns) if index and turn.is_target]
    if not pairs:
        raise BadRecord(
            "the chat has no answer from the assistant",
            "Add one or, to leave out unfinished chats, set SKIP_BAD_ROWS = True",
        )
    return pairs


def last_exchange(turns: Sequence[Turn]) -> tuple[str, str | None]:
    """For prediction: the inputs of the chat's last answer, and that answer if the chat already ends with it."""
    if len(turns) > 1 and turns[-1].role == "assistant":
        return _prompt(turns[:-1]), turns[-1].text
    return _prompt(turns), None


def is_chat(value: Any) -> bool:
    """Whether a value, which might as well be any text, is a turn or a list of turns."""
    if isinstance(value, str):
        return bool(_WRITTEN_CHAT.match(value))
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, Mapping) and bool(first.keys() & {"role", "from"})


def prompt_and_answers(prompt: Any, answers: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Any chats among them as texts. An answer that is a chat may repeat the turns before it, as in TRL's datasets."""
    turns = read_chat(as_list(prompt, "the prompt")) if is_chat(prompt) else []
    chats = {field: read_chat(as_list(value, field)) for field, value in answers.items() if is_chat(value)}
    for field, chat in chats.items():
        if not chat or chat[-1].role != "assistant":
            raise damaged(f"{field} does not end with the assistant's turn")
    openings = {tuple(chat[:-1]) for chat in chats.values()}
    if len(openings) > 1:
        raise damaged(f"{' and '.join(chats)} differ before their last turn")
    opening = list(next(iter(openings), ()))
    turns = opening if opening[: len(turns)] == turns else turns + opening
    return _prompt(turns) if turns else prompt, {**answers, **{field: chat[-1].text for field, chat in chats.items()}}


def _prompt(turns: Sequence[Turn]) -> str:
    """A lone question stays as it is, so that the model takes plain texts too."""
    if len(turns) == 1 and turns[0].role == "user":
        return turns[0].text
    return "\n".join(f"{turn.role}: {turn.text}" for turn in turns)
