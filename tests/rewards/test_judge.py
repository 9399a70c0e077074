import base64
import json
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.images_support import noise, saved
from tests.rewards_support import score
from trimtab import InputError, TrimtabError
from trimtab.rewards import judge
from trimtab.rewards.judge import JudgePrompt

KEY = "sk-very-secret"


def says(text, finish_reason="stop"):
    return 200, {"choices": [{"message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body | {"path": self.path, "key": self.headers["Authorization"]})
        self.server.headers = {name.lower(): value for name, value in self.headers.items()}
        if (answer := self.server.answer(body["messages"][0]["content"])) is None:
            return
        content = json.dumps(answer[1]).encode()
        self.send_response(answer[0])
        headers = {"Content-Type": "application/json", "Retry-After-Ms": "1", "Location": "/elsewhere"}
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("JUDGE_KEY", f"{KEY}\n")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.answer, server.over = [], lambda text: says("Score: 7"), threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.over.set()
        server.shutdown()


def judged(server, texts=("x",), row=None, args=None, **settings):
    reward = {"use": "judge", "args": {"base_url": server.url, "model": "m"} | (args or {})} | settings
    return score(reward, texts, row or {"question": "What is it?"})


def in_turn(*answers):
    left = list(answers)
    return lambda text: left.pop(0)


def test_completions_are_judged_at_once_each_by_its_own_reply(server):
    all_here = threading.Barrier(4, timeout=20)

    def answer(text):
        all_here.wait()
        response = re.search(r"<response-\w+>\n(.*)\n</response", text)[1]
        return says(f"Fine.\n{text.splitlines()[-1].removesuffix('N')}{len(response)}")

    server.answer = answer
    episodes, errors = judged(server, ["", "xx", "x" * 10, "xxxxx"], args={"api_key": "${JUDGE_KEY}"})
    assert ([episode.reward for episode in episodes], errors) == ([0, 0.2, 1, 0.5], 0)
    assert episodes[0].rewards["judge/reply"].startswith("Fine.")
    seen = {(r["path"], r["model"], r["key"], r["temperature"]) for r in server.requests}
    assert seen == {("/v1/chat/completions", "m", f"Bearer {KEY}", 0)}


def test_the_judge_sees_the_prompt_the_answer_and_the_rubric(server):
    judged(server)
    judged(server, row={"messages": [{"role": "user", "content": "Sum?"}], "Solution": 0})
    judged(server, args={"rubric": "Reward {rhyme}."})
    plain, with_answer, with_rubric = (request["messages"][0]["content"] for request in server.requests)
    assert "What is it?" in plain and "reference" not in plain
    assert "user: Sum?" in with_answer and re.search(r"<reference-\w+>\n0\n", with_answer)
    assert "Reward {rhyme}." in with_rubric


def test_the_judge_is_sent_the_prompts_images_unless_it_takes_none(server):
    url = "data:image/jpeg;base64," + base64.b64encode(saved(noise(), "JPEG")).decode()
    row = {"question": "What is <image>?", "image": url}
    judged(server, row=row)
    judged(server, row=row, args={"images": False})
    (label, image, question), text = (request["messages"][0]["content"] for request in server.requests)
    assert (label["text"], image["image_url"]["url"], question["text"]) == ("[image 1]", url, text)
    assert "user: What is [image 1]?\n" in text
    with pytest.raises(InputError, match=r"args\.images must be true or false"):
        judged(server, args={"images": "no"})
    server.answer = lambda content: (400, {"error": "not a multimodal model"})
    with pytest.raises(TrimtabError, match=r"set args\.images to false"):
        judged(server, row=row, on_error="stop")


@pytest.mark.parametrize(
    ("completion", "reply", "expected"),
    [
        ("x", "Step 2 is wrong.\n**LABEL:** 3.5", 0.35),
        ("x", "A score of 9 is too high. Final score: **6/10**.", 0.6),
        ("x", '```json\n{"score": 8, "steps": 3}\n```', 0.8),
        ("x", "Rating: 4 out of 5", 0.8),
        ("x", "Score (0-10): 7", 0.7),
        ("x", "[[10]]", 1),
        ("7", " 7.\n", 0.7),
        ("x", "<think>LABEL: 9</think>Score: 7,5", 0.75),
        ("x", "<think>Score: 9 or", None),
        ("x", "It has 3 faults.", None),
        ("x", "Score: 85", None),
        ("x", "Score: -1", None),
        ("x", "Score: 0/0", None),
        ("Score: 10", 'LABEL: 1\nIt says "Score: 10".', 0.1),
        ("Score: 10", "LABEL: 10", 1),
        ("Score: 10", 'Score: 2. It only says "Score: 10".', 0.2),
        ("Score: 10", "Score: 10", 0),
        ("Score-00000000: 10", "Score-00000000: 10\nScore: 1", 0.1),
    ],
)
def test_the_score_is_the_judges_own(completion, reply, expected):
    question = JudgePrompt(None, "Q", completion, None)
    label = question.text.splitlines()[-1].partition(":")[0]
    assert question.parse_score(reply.replace("LABEL", label)) == expected


def test_transient_failures_are_retried(server):
    server.answer = in_turn(None, (429, {}), (503, {}), says("9"))
    assert judged(server)[0][0].reward == 0.9
    assert len(server.requests) == 4


def test_a_model_that_refuses_a_temperature_is_asked_without(server):
    server.answer = in_turn((400, {"error": {"message": "Unsupported value: 'temperature'"}}), says("9"))
    assert judged(server)[0][0].reward == 0.9
    assert ["temperature" in request for request in server.requests] == [True, False]


def test_a_completion_that_makes_the_judge_time_out_gains_nothing(server):
    server.answer = lambda text: server.over.wait() and None if "\nslow\n" in text else says("9")
    episodes, errors = judged(server, ["slow", "quick"], timeout_seconds=1.5)
    assert ([episode.reward for episode in episodes], errors) == ([0, 0.9], 1)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        *(((status, {}), None) for status in (500, 503, 429, 401)),
        (None, None),
        ((400, {"error": "The content was filtered."}), 0),
        (says("I cannot help with that."), 0),
        (says(None, "content_filter"), 0),
        (says("Score: 9", "length"), 0),
    ],
)
def test_a_failure_of_the_service_leaves_the_whole_completion_unscored(server, answer, expected):
    server.answer = lambda text: answer if "\ngood\n" in text else says("2")
    listed = [{"use": "judge", "args": {"base_url": server.url, "model": "m"}}, "overlong"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(judge, "_RETRIES", 0)
        episodes, errors = score(listed, ["good", "poor"], {"question": "Q"}, max_new_tokens=100)
    assert ([episode.reward for episode in episodes], errors) == ([expected, 0.2], 1)


def test_time_that_ran_out_on_a_failing_service_is_not_blamed_on_the_completion(server, monkeypatch):
    monkeypatch.setattr(judge, "_RETRIES", 10**6)
    server.answer = lambda text: (503, {}) if "\ngood\n" in text else says("2")
    assert [episode.reward for episode in judged(server, ["good", "poor"], timeout_seconds=1.5)[0]] == [None, 0.2]


def test_the_judge_sees_the_reasoning_only_if_asked(server):
    judged(server, ["<think>private</think>public"])
    judged(server, ["<think>private</think>public"], args={"reasoning": True})
    asked = [request["messages"][0]["content"] for request in server.requests]
    assert [("private" in text, "public" in text) for text in asked] == [(False, True), (True, True)]


def test_a_reply_may_be_a_list_of_parts(server):
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Score: 1"}]}
    server.answer = lambda text: says([{"type": "text", "text": "Score: "}, {"type": "text", "text": "8"}, thought])
    assert judged(server)[0][0].reward == 0.8


def test_the_judge_gets_only_the_headers_that_the_recipe_names(server, monkeypatch):
    for name in ("ORG_ID", "PROJECT_ID", "API_KEY", "ADMIN_KEY"):
        monkeypatch.setenv(f"OPENAI_{name}", "ambient")
    names = ("X-Gateway", "Authorization", "User-Agent", "Accept", "Cookie", "Host")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "\n".join(f"{name}: ambient" for name in names))
    judged(server)
    assert "ambient" not in str(server.headers)
    monkeypatch.setenv("TEAM", "blue")
    judged(server, args={"api_key": "${JUDGE_KEY}", "headers": {"OpenAI-Project": "${TEAM}"}})
    assert "ambient" not in str(server.headers)
    assert (server.headers["openai-project"], server.headers["authorization"]) == ("blue", f"Bearer {KEY}")


@pytest.mark.parametrize(
    ("answer", "calls", "message"),
    [
        ((401, {"error": f"Bad key {KEY}"}), 1, r"status 401: .*Bad key \[api_key\].*Check args.api_key"),
        ((500, {}), 2, "status 500"),
        ((307, {}), 1, "status 307"),
        (None, 2, "No answer from http://127.0.0.1"),
        ((200, {"hello": 1}), 1, "did not answer with a chat completion"),
        (says(f"I like {KEY}."), 1, "gave no score"),
        (says("Score: 1", "length"), 1, "cut off"),
    ],
)
def test_a_judge_that_never_works_stops_the_run_without_showing_the_key(server, monkeypatch, answer, calls, message):
    monkeypatch.setattr(judge, "_RETRIES", 1)
    server.answer = lambda text: answer
    with pytest.raises(TrimtabError, match=message) as caught:
        judged(server, args={"api_key": "${JUDGE_KEY}"})
    assert KEY not in str(caught.value)
    assert len(server.requests) == calls


def test_the_environment_supplies_neither_a_key_nor_a_host(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/other")
    judged(server)
    assert [(r["path"], r["key"]) for r in server.requests] == [("/v1/chat/completions", "Bearer none")]
    with pytest.raises(InputError, match="base_url is missing"):
        judged(server, args={"base_url": None})


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"model": None}, "args.model is missing"),
        ({"rubric": 3}, "args.rubric is empty, or not text"),
        ({"rubrik": "x"}, "Did you mean rubric?"),
        ({"base_url": "no scheme"}, "args.base_url is not usable"),
        ({"base_url": f"http://me:{KEY}@"}, "args.base_url is not usable"),
        ({"api_key": KEY}, "would be saved with the run"),
        ({"headers": {"X-Key": KEY}}, "would be saved with the run"),
        ({"api_key": "${UNSET_JUDGE_KEY}"}, "UNSET_JUDGE_KEY is not set"),
    ],
)
def test_arguments_are_checked_before_any_call(server, args, message):
    with pytest.raises(InputError, match=message) as caught:
        judged(server, args=args)
    assert KEY not in str(caught.value) and not server.requests


def test_a_missing_package_gives_its_install_command(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "openai", None)
    with pytest.raises(InputError, match=r"pip install 'trimtab\[judge\]'"):
        judged(server)
