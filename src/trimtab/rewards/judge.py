"""The `judge` reward: a model behind an OpenAI-compatible endpoint rates the completion."""

import re
from typing import Any
from urllib.parse import urlsplit

from trimtab.core.errors import InputError, first_line
from trimtab.core.records import Prompt
from trimtab.core.text import excerpt
from trimtab.rewards.calls import RewardError
from trimtab.rewards.judge_text import Question
from trimtab.rewards.setup import Setup

_RETRIES = 5
_KEPT_CHARACTERS = 2000
_EXAMPLES = {
    "model": "the name under which the endpoint serves the judge",
    "base_url": "an address such as http://localhost:8000/v1, with no password or query in it",
    "api_key": "the name of an environment variable, such as ${OPENAI_API_KEY}",
    "rubric": "text that says what to reward",
}
_REMEDIES = {401: "Check args.api_key.", 403: "Check args.api_key.", 404: "Check args.model and args.base_url."}


class Judge:
    def __init__(self, setup: Setup) -> None:
        args = _checked(setup)
        try:
            import openai
        except ImportError:
            raise InputError(f"{setup.key}: it needs one more package: pip install 'trimtab[judge]'") from None
        self._openai = openai
        self._model, self._address, self._rubric = args["model"], args["base_url"], args.get("rubric")
        self._key = args.get("api_key")
        self._sends_images = setup.args.get("images") is not False
        self._sampling: dict[str, Any] = {"temperature": 0}
        self._client = openai.AsyncOpenAI(
            base_url=self._address,
            # Given no key, the client would send the one in OPENAI_API_KEY, whoever the host is.
            api_key=self._key or "none",
            # The client backs off after 408, 409, 429, 5xx, a lost connection or a silence, and heeds Retry-After.
            max_retries=_RETRIES,
            timeout=setup.time_limit / 2,
            http_client=openai.DefaultAsyncHttpxClient(follow_redirects=False),
        )

    async def __call__(self, completion: str, prompt: Prompt, answer: Any = None) -> dict[str, Any]:
        question = Question(self._rubric, prompt, completion, answer)
        content = question.with_pictures() if self._sends_images else question.text
        try:
            reply = self._without_key(await self._ask(content))
        except self._openai.APIStatusError as error:
            said = excerpt(self._without_key(error.response.text), 300)
            remedy = _REMEDIES.get(404 if error.status_code < 400 else error.status_code, "")
            if not remedy and content != question.text:
                remedy = "If the judge takes no images, set args.images to false."
            raise RewardError(f"{self._address} answered with status {error.status_code}: {said} {remedy}") from None
        except self._openai.OpenAIError as error:
            cause = self._without_key(first_line(error.__cause__ or error))
            raise RewardError(f"No answer from {self._address} ({cause}). Is the judge running there?") from None
        if (score := question.score(reply)) is None:
            raise RewardError(f'The judge gave no score from 0 to 10. Its reply ends: "{excerpt(reply[-200:], 300)}"')
        return {"score": score, "reply": reply[-_KEPT_CHARACTERS:]}

    async def close(self) -> None:
        await self._client.close()

    async def _ask(self, content: Any) -> str:
        sampling = self._sampling
        try:
            # One user message, since not every model's template takes a system message.
            response = await self._client.chat.completions.create(
                model=self._model, messages=[{"role": "user", "content": content}], **sampling
            )
            choice = response.choices[0]
            reply = choice.message.content or ""
        except self._openai.BadRequestError as error:
            if not sampling or "temperature" not in error.message:
                raise
            self._sampling = {}  # Reasoning models refuse any temperature but their own.
            return await self._ask(content)
        except (AttributeError, LookupError, TypeError, ValueError):
            raise RewardError(f"{self._address} did not answer with a chat completion. Check args.base_url.") from None
        if choice.finish_reason == "length":
            raise RewardError("The judge's reply was cut off before its verdict. Raise the server's limit on tokens.")
        return reply

    def _without_key(self, text: str) -> str:
        """Some servers repeat the key that they refuse."""
        return text.replace(self._key, "[api_key]") if self._key else text


def _checked(setup: Setup) -> dict[str, str]:
    """No message here shows a value, since any of them might be the key in the wrong place."""
    setup.allow_only([*_EXAMPLES, "images"])
    args = {name: value for name, value in setup.args.items() if value is not None}
    if not isinstance(args.pop("images", True), bool):
        raise setup.error("images", "must be true or false.")
    for name in ("model", "base_url", *args):
        if not isinstance(args.get(name), str) or not args[name].strip():
            problem = "is empty, or not text" if name in args else "is missing"
            raise setup.error(name, f"{problem}. Give {_EXAMPLES[name]}.")
        args[name] = args[name].strip()
    if not _is_address(args["base_url"]):
        raise setup.error("base_url", f"is not usable. Give {_EXAMPLES['base_url']}.")
    if "api_key" in args and not re.fullmatch(r"\$\{\w+\}", setup.written_args["api_key"]):
        raise setup.error(
            "api_key", f"would be saved with the run. Give {_EXAMPLES['api_key']}, or omit it if no key is needed."
        )
    if not re.fullmatch(r"[!-~]*", args.get("api_key", "")):
        raise setup.error("api_key", "holds a space or a character that no key has. Set the variable again.")
    return args


def _is_address(text: str) -> bool:
    try:
        url = urlsplit(text)
        is_plain = text.isprintable() and " " not in text and not (url.query or url.fragment or "@" in url.netloc)
        return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0 and is_plain
    except ValueError:
        return False
