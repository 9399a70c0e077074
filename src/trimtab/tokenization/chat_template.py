"""Which chat template a recipe means. It needs a tokenizer, and no torch."""

import re
from pathlib import Path
from typing import Any

from trimtab.core.errors import InputError
from trimtab.recipe.fields import is_jinja
from trimtab.recipe.schema import Chat


def choose_template(tokenizer: Any, chat: Chat) -> str | None:
    if chat.template is None:
        template = tokenizer.get_chat_template() if tokenizer.chat_template else None
    elif chat.template == "none" or is_jinja(chat.template):
        template = None if chat.template == "none" else chat.template
    else:
        try:
            template = Path(chat.template).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"chat.template: give Jinja text, a UTF-8 file of it, or none. ({error})") from None
    if template is None and (chat.system is not None or chat.template_args):
        key = "chat.system" if chat.system is not None else "chat.template_args"
        raise InputError(f"{key}: needs a chat template, and none is in use. Remove it, or set chat.template.")
    for name in chat.template_args:
        if not name.isidentifier() or not re.search(rf"\b{name}\b", template or ""):
            raise InputError(f"chat.template_args: the chat template has no variable {name}. Remove it.")
    return template
